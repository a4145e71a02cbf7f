"""The norms and softmaxes at their edges: hard values, batches, `out` and bad input."""

import numpy as np
import pytest
import torch

import corekernels as ck
from tests.cases import FIRST
from tests.cases import norms as formulas
from tests.harness import F16, F32, assert_close, assert_same_bits, exact

OPS = ("layer_norm", "group_norm", "poly_norm", "dyt", "softmax", "sparsemax")


def first_case(name, target, dtype=F32):
    case = FIRST[name]
    arrays = {key: target.put(value) for key, value in case.values(dtype).items()}
    return getattr(ck, name), arrays | case.options


@pytest.mark.parametrize("name", OPS)
def test_a_sample_has_the_same_bits_alone_and_in_place(name, target):
    function, arguments = first_case(name, target)
    x = arguments.pop("x")
    together = target.get(function(x, **arguments))

    alone = target.get(function(target.put(target.get(x)[1:2]), **arguments))
    function(x, **arguments, out=x)

    assert_same_bits([alone, target.get(x)], [together[1:2], together])


@pytest.mark.parametrize("name", ["layer_norm", "group_norm"])
def test_a_large_mean_does_not_spoil_the_variance(name, target):
    function, arguments = first_case(name, target)
    # Each value is exact, and so is each row's mean, but the squares near 2^28 have no bits left
    # for the variance.
    pattern = np.resize(np.float32([-1, 0.5, 1, -0.5]), arguments["x"].shape)
    plain = target.get(function(**arguments | {"x": target.put(pattern)}))

    moved = target.get(function(**arguments | {"x": target.put(pattern + 2**14)}))

    assert_close(moved, plain)


def test_a_split_group_with_a_large_mean_is_right_in_place(target):
    steps = np.repeat(np.float32([-3, 0, 3]), 44_000) + np.resize(np.float32([-1, 1]), 132_000)
    x, ones = target.put((steps + 2**14).reshape(1, 3, -1)), target.put(np.ones(3, F32))

    ck.group_norm(x, ones, ones, groups=1, eps=2, out=x)

    assert_close(target.get(x).ravel(), steps / 3 + 1, slack=2e-4)  # the variance is 7


@pytest.mark.parametrize("name", ["layer_norm", "group_norm"])
def test_backward_keeps_the_mean_in_float32(name, target):
    _, arguments = first_case(name, target, F16)
    rng, shape = np.random.default_rng(0), arguments["x"].shape
    x = (1024 + rng.integers(0, 2, shape)).astype(F16)  # float16 has nothing between the two
    dy = rng.standard_normal(shape).astype(F16)

    _, saved = getattr(ck, name + "_forward")(**arguments | {"x": target.put(x)})
    dx = target.get(getattr(ck, name + "_backward")(saved, target.put(dy))[0])

    wide = {key: exact(value) for key, value in FIRST[name].values(F16).items()}
    wide["x"] = exact(x).requires_grad_()
    y = getattr(formulas, name)(None, **wide, **FIRST[name].options)
    assert_close(dx, torch.autograd.grad(y, wide["x"], exact(dy))[0], slack=2e-4)


def test_layer_norm_of_a_constant_row_is_the_bias(target):
    function, arguments = first_case("layer_norm", target)
    x = target.put(np.full((3, 64), 1234.567, F32))

    y = target.get(function(**arguments | {"x": x}))

    np.testing.assert_array_equal(y, np.broadcast_to(target.get(arguments["bias"]), y.shape))


def test_group_norm_writes_to_a_channels_last_out(target):
    function, arguments = first_case("group_norm", target)
    shape = arguments["x"].shape
    out = target.put(np.zeros((shape[0], *shape[2:], shape[1]), F32)).transpose(0, 3, 1, 2)

    function(**arguments, out=out)

    assert_same_bits([target.get(out)], [target.get(function(**arguments))])


def test_dyt_is_accurate_near_zero_and_saturates(target):
    x = np.geomspace(1e-30, 1e30, 64 * 3).astype(F32).reshape(3, 64) * np.float32([[1], [-1], [1]])
    ones = np.ones(64, F32)

    y = ck.dyt(*map(target.put, (x, ones[:1], ones, 0 * ones)))

    np.testing.assert_allclose(target.get(y), np.tanh(x.astype(np.float64)), rtol=5e-6)


@pytest.mark.parametrize("function", [ck.softmax, ck.sparsemax])
def test_a_row_without_an_answer_is_nan_and_spares_its_neighbours(function, target):
    x = np.zeros((5, 64), F32)
    x[0], x[1, 63], x[2, 0], x[4, 1:] = -np.inf, np.nan, np.inf, -np.inf

    y = target.get(function(target.put(x)))

    assert np.isnan(y[:3]).all()
    np.testing.assert_allclose(y[3:], [np.full(64, 1 / 64), np.eye(64)[0]], rtol=1e-6)


def test_a_score_at_the_threshold_of_sparsemax_is_off_the_support(target):
    x = np.full((1, 64), -9, F32)
    x[0, :3] = 1, 1, 0.5
    y, saved = ck.sparsemax_forward(target.put(x))

    dx = ck.sparsemax_backward(saved, target.put(np.arange(64, dtype=F32)[None]))

    np.testing.assert_array_equal(target.get(y)[0], [0.5, 0.5] + [0] * 62)
    np.testing.assert_array_equal(target.get(dx)[0], [-0.5, 0.5] + [0] * 62)


def zeros(*shape, dtype=F32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("layer_norm", {"bias": zeros(63)}, ValueError, r"bias must have shape \(64,\)"),
        ("layer_norm", {"eps": -1}, ValueError, "eps must be at least 0"),
        ("layer_norm", {"x": zeros()}, ValueError, r"x must have shape \(\.\.\., hidden\)"),
        ("group_norm", {"groups": 4}, ValueError, "groups must divide the 6 channels of x, got 4"),
        ("group_norm", {"groups": 0}, ValueError, "groups must be at least 1"),
        ("group_norm", {"x": zeros(6)}, ValueError, r"x must have shape \(batch, channels, "),
        ("group_norm", {"weight": zeros(3)}, ValueError, r"weight must have shape \(6,\)"),
        ("poly_norm", {"weight": zeros(4)}, ValueError, r"weight must have shape \(3,\)"),
        ("poly_norm", {"bias": zeros(2)}, ValueError, "bias must have one element"),
        ("dyt", {"alpha": zeros(64)}, ValueError, "alpha must have one element"),
        ("dyt", {"gamma": None}, TypeError, "gamma must be an array"),
        ("softmax", {"dim": 3}, ValueError, "dim must be at most 2, got 3"),
        ("softmax", {"x": zeros(4, dtype="int32")}, TypeError, "x must be float32"),
        ("sparsemax", {"dim": -4}, ValueError, "dim must be at least -3, got -4"),
        ("sparsemax", {"dim": 1.0}, TypeError, "dim must be of type int"),
    ],
)
def test_bad_input_is_named(name, changes, error, message):
    case = FIRST[name]
    with pytest.raises(error, match=f"^{name}: {message}"):
        getattr(ck, name)(**case.values(F32) | case.options | changes)

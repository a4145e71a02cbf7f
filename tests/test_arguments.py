"""What is valid depends on neither earlier calls nor whether a number comes as an array."""

import inspect
from contextlib import nullcontext
from decimal import Decimal

import ml_dtypes
import numpy as np
import pytest
import torch

import corekernels as ck
from corekernels.runtime.op import OPS
from tests.cases import FIRST
from tests.harness import F32, as_tuple, assert_same_bits, incoming
from tests.producers import Producer
from tests.targets import TARGETS, from_torch, to_torch

LOSSES = ["cross_entropy", "fused_linear_cross_entropy", "kl_div", "jsd", "tvd", "fused_linear_jsd"]


@pytest.fixture(
    params=[
        "numpy",
        "cpu",
        "mode",
        *(pytest.param(p, marks=pytest.mark.gpu) for p in ("cupy", "cuda")),
    ]
)
def call(request):
    """Calls an op on its first case, by one of the routes that a call can take."""
    route, arrays = request.param, {}
    if route in TARGETS:
        put, get = TARGETS[route].put, TARGETS[route].get
    else:
        put, get = lambda v: to_torch(v, "cuda" if route == "cuda" else "cpu"), from_torch

    def call(name, **options):
        if name not in arrays:
            arrays[name] = {key: put(value) for key, value in FIRST[name].values(F32).items()}
        with torch.device("cpu") if route == "mode" else nullcontext():
            found = getattr(ck, name)(**arrays[name], **FIRST[name].options | options)
        return [get(result) for result in as_tuple(found)]

    return call


@pytest.mark.parametrize(
    ("name", "option", "good", "equal"),
    [
        ("group_norm", "groups", 2, [2.0, np.float32(2), 2 + 0j, np.array(2), torch.tensor(2)]),
        ("rms_norm", "round_before_weight", True, [1.0, np.float64(1), torch.tensor(True)]),
        ("rms_norm", "eps", 0.5, [Decimal("0.5"), 0.5 + 0j, np.array(0.5), torch.tensor(0.5)]),
        ("multi_token_attention", "stride", (1, 1), [(1.0, 1), [1, 1.0], 1.0]),
        ("fused_linear_cross_entropy", "ignore_index", -100, [-100.0]),
    ],
)
def test_an_option_is_refused_even_after_calls_with_an_equal_one(call, name, option, good, equal):
    for bad in equal:
        for _ in range(4):
            call(name, **{option: good})
        with pytest.raises(TypeError, match=f"^{name}: .*{option} must be"):
            call(name, **{option: bad})


@pytest.mark.parametrize(
    ("name", "option", "usual", "others"),
    [
        ("group_norm", "groups", 2, [np.int64(2), np.uint8(2)]),
        ("rms_norm", "round_before_weight", True, [np.True_, 1]),
        ("rms_norm", "eps", 1.0, [1, np.float16(1), ml_dtypes.bfloat16(1), np.int32(1)]),
        ("multi_token_attention", "stride", (1, 2), [[1, 2], (np.int64(1), 2)]),
    ],
)
def test_an_option_may_be_any_type_that_means_the_same(call, name, option, usual, others):
    found = [call(name, **{option: value}) for value in others]
    for each in found:
        assert_same_bits(each, call(name, **{option: usual}))


def test_an_option_that_only_compares_equal_keeps_its_own_value(call):
    rounded = np.float16(0.1)  # NumPy 2 compares it with a float in float16
    expected = call("rms_norm", eps=float(rounded))
    for _ in range(4):
        call("rms_norm", eps=0.1)
    assert_same_bits(call("rms_norm", eps=rounded), expected)


def test_the_sign_of_a_zero_option_does_not_depend_on_which_came_first(call):
    call("swiglu", out_scale=-0.0, gate_scale=1.25)
    after_negative = call("swiglu", out_scale=0.0, gate_scale=1.25)
    assert_same_bits(after_negative, call("swiglu", out_scale=0.0, gate_scale=1.375))


def losses(name, target, live):
    values = FIRST[name].values(F32)
    labels = "labels" if "labels" in OPS[name].inputs else "target"
    values[labels] = np.int64([0] * live + [-100] * (9 - live))
    arrays = {key: target.put(value) for key, value in values.items()}
    return lambda divisor: getattr(ck, name + "_forward")(**arrays, divisor=divisor)


@pytest.mark.parametrize("name", LOSSES)
def test_a_divisor_out_of_range_is_reported_and_spoils_the_loss(name, target):
    forward, one = losses(name, target, live=1), target.put(np.float32(1))
    for bad in (-1, np.nan, np.inf):
        with pytest.raises(ValueError, match=f"^{name}: divisor must be"):
            forward(bad)
    for bad in (0, *(target.put(np.float32(v)) for v in (-1.5, 0, np.nan, np.inf, 1e-40))):
        shown = "0" if isinstance(bad, int) else f"{target.get(bad):g}"[:4]
        shown = r"\S+" if shown == "9.99" else shown  # a GPU may have read it as 0
        with pytest.raises(ck.OutOfBoundsError, match=f"^{name}: divisor must be .* got {shown}"):
            loss, saved = forward(bad)
            dx = as_tuple(getattr(ck, name + "_backward")(saved, one))[0]
            assert np.isnan(target.get(loss)) and np.isnan(target.get(dx)[0]).all()
            assert not target.on_host
            forward(one)
        ck.check_errors()


@pytest.mark.parametrize("name", LOSSES)
def test_only_a_divisor_of_zero_is_excused_when_every_row_is_ignored(name, target):
    forward = losses(name, target, live=0)
    for zero in (0, target.put(np.float32(0))):
        assert target.get(forward(zero)[0]) == 0
    ck.check_errors()
    with pytest.raises(ck.OutOfBoundsError, match="got -1"):
        forward(target.put(np.float32(-1)))
        ck.check_errors()


@pytest.mark.parametrize("put", [np.asarray, Producer, torch.tensor])
@pytest.mark.parametrize("name", sorted(FIRST))
def test_a_dtype_that_no_op_takes_is_refused_with_those_that_the_argument_does(name, put):
    values = FIRST[name].values(F32)
    for key, value in values.items():
        integers = value.dtype.kind in "iu"
        wrong = "uint16" if integers else "float64"
        arrays = {k: put(v.astype(wrong) if k == key else v) for k, v in values.items()}
        if put is torch.tensor and key in FIRST[name].gradients:
            arrays[key].requires_grad_()
        needed = "(int64 or int32|uint8.*)" if integers else "float.*"
        with pytest.raises(TypeError, match=f"^{name}: {key} must be {needed}, got {wrong}"):
            getattr(ck, name)(**arrays, **FIRST[name].options)


@pytest.mark.parametrize("name", sorted(n for n in FIRST if OPS[n].differentiable))
def test_backward_takes_its_gradients_by_the_names_that_it_shows(name):
    case, backward = FIRST[name], getattr(ck, name + "_backward")

    def forward():
        return getattr(ck, name + "_forward")(**case.values(F32), **case.options)

    results, saved = forward()
    grads = incoming(case, as_tuple(results))
    names = [name for name in inspect.signature(backward).parameters if name != "onto"]
    assert str(inspect.signature(backward)) in backward.__doc__
    named = dict(reversed(list(zip(names, (forward()[1], *grads), strict=False))))
    assert_same_bits(as_tuple(backward(**named)), as_tuple(backward(saved, *grads)))


def test_wrt_may_be_any_iterable():
    x = np.float32([[1, 7]])
    _, saved = ck.rms_norm_forward(x, x[0], wrt=iter(["x"]))
    assert [g is None for g in ck.rms_norm_backward(saved, dy=x)] == [False, True]


def test_named_options_reach_the_fields_of_their_names():
    for op in OPS.values():
        named = {name: name for name in reversed(op.option_types())}
        assert vars(op(*op.options(**named))) == named

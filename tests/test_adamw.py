"""`corekernels.adamw` against a float64 formula, on the NumPy path, the emulator and the GPU."""

import math

import numpy as np
import pytest
import torch

import corekernels as ck
from corekernels.runtime import execute
from corekernels.runtime.views import numpy_dtype
from tests.harness import BF16, F16, F32, Placed, assert_close, assert_same_bits
from tests.targets import TARGETS

LISTS = ("weights", "grads", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs")
# No axes, no elements, less than a pack, whole tiles, and tiles with a ragged tail.
SHAPES = ((), (0, 3), (7,), (2, 2048), (33, 131))
LARGE = {"lr": 0.3, "betas": (0.8, 0.95), "eps": 0.05, "weight_decay": 0.4}  # so each one shows


def formula(arrays, step, lr, betas, eps, weight_decay, factor=1.0):
    """What one weight's arrays become."""
    w, g, m, v, *largest = (array.astype(np.float64) for array in arrays)
    m = betas[0] * m + (1 - betas[0]) * factor * g
    v = betas[1] * v + (1 - betas[1]) * (factor * g) ** 2
    largest = [np.maximum(each, v) for each in largest]
    root = np.sqrt((largest[0] if largest else v) / (1 - betas[1] ** step))
    w = w * (1 - lr * weight_decay) - lr * m / (1 - betas[0] ** step) / (root + eps)
    return w, g, m, v, *largest


class Model:
    """Random weights and their other arrays. `dtypes` and `layouts` have an item for each list."""

    def __init__(self, target, dtypes, shapes=SHAPES, layouts=("dense",) * 5):
        rng, self.target = np.random.default_rng(0), target
        self.values = [
            [
                np.asarray(rng.normal(size=shape) ** (1 + (at > 2))).astype(numpy_dtype(dtype))
                for at, dtype in enumerate(dtypes)
            ]
            for shape in shapes
        ]
        self.placed = [
            [Placed(target, *pair) for pair in zip(own, layouts, strict=False)]
            for own in self.values
        ]
        names = enumerate(LISTS[: len(dtypes)])
        self.lists = {name: [own[at].array for own in self.placed] for at, name in names}
        self.norm = math.sqrt(sum((own[1].astype(np.float64) ** 2).sum() for own in self.values))

    def now(self):
        return [self.target.get(item.array) for own in self.placed for item in own]

    def assert_stepped(self, steps, **options):
        steps = np.broadcast_to(steps, len(self.values))
        for values, placed, step in zip(self.values, self.placed, steps, strict=True):
            expected = formula(values, step, **options)
            for name, item, want in zip(LISTS, placed, expected, strict=False):
                assert_close(self.target.get(item.array), want, f"{name} of shape {want.shape}")
                item.assert_unchanged(inside=name == "grads")

    def assert_unchanged(self):
        for own in self.placed:
            for item in own:
                item.assert_unchanged()


@pytest.mark.parametrize(
    "dtypes",
    [(BF16,) * 4, (F32,) * 4, (F16,) * 5, (BF16, BF16, F32, F32), (F32, F16, BF16, F32, BF16)],
    ids="-".join,
)
def test_a_step_matches_the_formula(target, dtypes):
    model = Model(target, dtypes)
    assert ck.adamw(**model.lists, step=3, **LARGE) is None
    model.assert_stepped(3, **LARGE)


@pytest.mark.parametrize(
    "layouts",
    [
        ("offset", "dense", "dense", "offset"),
        ("transposed",) * 4,
        ("padded", "broadcast", "flipped", "transposed"),
    ],
    ids="-".join,
)
def test_any_layout_is_stepped_and_clipped(target, layouts):
    model = Model(target, (BF16,) * 4, ((5, 3), (33, 131)), layouts)
    for values, placed in zip(model.values, model.placed, strict=True):
        values[1] = target.get(placed[1].array)  # a broadcast keeps one row
    norm = math.sqrt(sum((own[1].astype(np.float64) ** 2).sum() for own in model.values))
    found = ck.adamw(**model.lists, step=1, max_grad_norm=20, **LARGE)
    assert_close(target.get(found), norm)
    model.assert_stepped(1, factor=20 / norm, **LARGE)


@pytest.mark.parametrize("limit", [10.0, 1e3, math.inf])
def test_gradients_are_unscaled_and_then_clipped_by_their_joint_norm(target, limit):
    model = Model(target, (BF16,) * 4, (*SHAPES, (2**14 + 9,)))  # one fills a tile of the norm
    scale, norm = target.put(np.float32(4)), model.norm / 4
    options = {"max_grad_norm": limit, "grad_scale": scale, "maximize": True}
    assert_close(target.get(ck.adamw(**model.lists, step=2, **options, **LARGE)), norm)
    model.assert_stepped(2, factor=-min(1, limit / norm) / 4, **LARGE)


@pytest.mark.parametrize("found_inf", [0, 2])
def test_counts_advance_on_the_device_unless_the_step_is_skipped(target, found_inf):
    """The list is longer than any one launch has room for."""
    model = Model(target, (BF16,) * 4, [(1 + at % 11,) for at in range(450)])
    before = np.float32(np.arange(450) % 7 * 3)
    steps, lr, skip = map(target.put, (before, np.float32([LARGE["lr"]]), np.float32(found_inf)))
    options = LARGE | {"lr": lr, "found_inf": skip, "max_grad_norm": 5.0}
    assert_close(target.get(ck.adamw(**model.lists, step=steps, **options)), model.norm)
    np.testing.assert_array_equal(target.get(steps), before + (not found_inf))
    if found_inf:
        model.assert_unchanged()
    else:
        model.assert_stepped(before + 1, factor=5 / model.norm, **LARGE)


def test_a_schedule_plans_nothing_anew(target, monkeypatch):
    for options in ({"step": 1}, {"step": 2, "seed": 1, **LARGE, "lr": 0.1}):
        ck.adamw(**Model(target, (BF16,) * 4).lists, **options)
    monkeypatch.setattr(execute, "_plan", None)
    model = Model(target, (BF16,) * 4)
    ck.adamw(**model.lists, step=10**6, seed=5, **LARGE)
    model.assert_stepped(10**6, **LARGE)


def test_a_weight_that_never_had_a_gradient_only_decays(target):
    w, g, m, v = (target.put(np.full(9, x, np.float32)) for x in (2, 0, 0, 0))
    ck.adamw([w], [g], [m], [v], 1, lr=0.5, weight_decay=0.5)
    assert [set(target.get(each)) for each in (w, m, v)] == [{1.5}, {0}, {0}]


def rounded_at_random(target, steps, seed=0, start=1.0):
    """Two equal weights after steps of 2^-12 each, which is a sixteenth of their spacing."""
    lists = [
        [target.put(np.full(2**13, x, numpy_dtype(BF16))) for _ in range(2)]
        for x in (start, 1, 0, 0)
    ]
    options = {"lr": 2**-12, "betas": (0, 0), "weight_decay": 0, "stochastic_rounding": True}
    for step in steps:
        ck.adamw(*lists, step, seed=seed, **options)
    return [target.get(weight).astype(np.float64) for weight in lists[0]]


@pytest.mark.parametrize("start", [1.0, -0.75])
def test_stochastic_rounding_keeps_updates_too_small_for_bfloat16(target, start):
    moves = (start - np.stack(rounded_at_random(target, range(1, 17), start=start))) * 2**8
    variance = 16 * (1 / 16) * (15 / 16)  # of 16 independent draws
    by_lane = moves.reshape(-1, 8).mean(0)
    np.testing.assert_allclose(by_lane, 1, atol=4 * math.sqrt(variance * 8 / moves.size))
    np.testing.assert_allclose(moves.var(), variance, rtol=0.05)


def test_the_noise_follows_the_seed_the_step_and_the_place_in_the_list(target):
    first, second = rounded_at_random(target, [1])
    np.testing.assert_array_equal(rounded_at_random(target, [1])[0], first)
    others = (second, rounded_at_random(target, [2])[0], rounded_at_random(target, [1], -1)[0])
    for other in (*others, np.roll(first, 1), np.roll(first, 8)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.05


def test_stochastic_rounding_lets_a_second_moment_decay(target):
    """To nearest, 0.999 times any bfloat16 is that number again."""
    w, g, m, v = (target.put(np.full(2**13, x, numpy_dtype(BF16))) for x in (1, 0, 0, 1))
    ck.adamw([w], [g], [m], [v], 1, stochastic_rounding=True)
    assert target.get(v).astype(np.float64).mean() == pytest.approx(0.999, abs=1e-4)


@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_stochastic_rounding_has_the_same_bits_on_any_device_and_in_any_layout(target, layout):
    shapes = ((5, 3), (33, 131))
    models = (
        Model(target, (BF16,) * 4, shapes, (layout,) * 4),
        Model(TARGETS["numpy"], (BF16,) * 4, shapes),
    )
    for model in models:
        ck.adamw(**model.lists, step=5, stochastic_rounding=True, seed=2**40, **LARGE)
    assert_same_bits(*(model.now() for model in models))
    models[0].assert_stepped(5, **LARGE)


def test_stochastic_rounding_leaves_infinities_and_nan_as_they_are(target):
    odd = [np.inf, -np.inf, np.nan, 0] * 16
    w, g, m, v = (target.put(np.full(64, x, numpy_dtype(BF16))) for x in (odd, 0, 0, 0))
    ck.adamw([w], [g], [m], [v], 1, stochastic_rounding=True)
    np.testing.assert_array_equal(target.get(w).astype(np.float32), odd)


def last(name, make):
    """Spoils the end of a list, so that all before it could have been written."""
    return lambda lists, put: {name: [*lists[name][:-1], make(lists, put)]}


def array(name, *shape, dtype=F32):
    return lambda lists, put: {name: put(np.ones(shape, dtype))}


REFUSED = [
    ({"lr": -1.0}, ValueError, "lr must be at least 0"),
    ({"lr": math.nan}, ValueError, "lr must be finite"),
    ({"lr": "0.1"}, TypeError, "lr must be a number or an array"),
    ({"betas": (0.9, 1.0)}, ValueError, r"betas\[1\] must be at least 0 and below 1, got 1"),
    ({"betas": (-0.1, 0.9)}, ValueError, r"betas\[0\] must be at least 0 and below 1, got -0.1"),
    ({"betas": 0.9}, TypeError, "betas must be two numbers"),
    ({"eps": -1e-8}, ValueError, "eps must be at least 0"),
    ({"weight_decay": -0.1}, ValueError, "weight_decay must be at least 0"),
    ({"step": 0}, ValueError, "step must be at least 1"),
    ({"step": 1.0}, TypeError, "step must be of type int"),
    ({"seed": 0.5}, TypeError, "seed must be of type int"),
    ({"max_grad_norm": 0}, ValueError, "max_grad_norm must be above 0"),
    ({"stochastic_rounding": "no"}, TypeError, "stochastic_rounding must be of type bool"),
    (array("lr", 2), ValueError, "lr must have one element"),
    (array("step", 3), ValueError, r"step must have shape \(2,\)"),
    (array("step", 2, dtype="int64"), TypeError, "step must be float32"),
    (array("grad_scale", 2), ValueError, "grad_scale must have one element"),
    (array("grads", 2, 4), TypeError, "grads must be a list"),
    (lambda lists, put: {"grads": lists["grads"][:1]}, ValueError, "grads must hold 2 arrays"),
    (last("grads", lambda _, put: put(np.ones(5, F32))), ValueError, r"grads\[1\] must have shape"),
    (last("grads", lambda _, put: put(np.ones(4, "int32"))), TypeError, r"grads\[1\] must be"),
    (last("grads", lambda *_: None), TypeError, r"grads\[1\] must be"),
    (last("weights", lambda lists, _: lists["weights"][0]), ValueError, "overlaps"),
    (last("exp_avgs", lambda lists, _: lists["grads"][0]), ValueError, "overlaps"),
]


def test_a_refused_step_changes_nothing_even_after_a_good_one(target):
    ck.adamw(**Model(target, (BF16,) * 4, [(4,)] * 2).lists, step=1)
    model = Model(target, (BF16,) * 4, [(4,)] * 2)
    for change, error, message in REFUSED:
        changes = change(model.lists, target.put) if callable(change) else change
        with pytest.raises(error, match=f"^adamw: .*{message}"):
            ck.adamw(**model.lists | {"step": 1} | changes)
        model.assert_unchanged()


@pytest.mark.gpu
def test_a_weight_may_have_more_than_two_billion_elements():
    size = 2**31 + 11
    if torch.cuda.mem_get_info()[0] < 10 * size:
        pytest.skip("needs 20 GiB")
    w, g, m, v = (torch.full((size,), x, dtype=torch.bfloat16, device="cuda") for x in (1, 0, 0, 0))
    g[-3:] = 2
    norm = ck.adamw([w], [g], [m], [v], 1, lr=0.5, weight_decay=0.5, max_grad_norm=1.0)
    assert norm.item() == pytest.approx(math.sqrt(12))
    assert w[-3:].tolist() == [0.25] * 3
    assert w[:-3].min().item() == w[:-3].max().item() == 0.75


@pytest.mark.parametrize(
    ("name", "value"),
    [("lr", -1), ("lr", np.nan), ("grad_scale", 0), ("grad_scale", np.inf), ("step", -5)],
)
def test_a_bad_value_in_an_array_changes_nothing(target, name, value):
    model = Model(target, [F32] * 4, shapes=[(3,)] * 450)  # more than one launch's weights
    before, counts = model.now(), np.zeros(450, np.float32)
    counts[-1] = value * (name == "step") if np.isfinite(value) else 0
    given = {name: target.put(np.float32([value])), "step": target.put(counts)}
    with pytest.raises(ValueError, match=f"{name}.* must be .*, got {value}"):
        ck.adamw(**model.lists, **given)
        ck.check_errors()
    for found, expected in zip([*model.now(), target.get(given["step"])], [*before, counts]):
        assert_same_bits(found, expected)

"""Cases, and the comparison of an op with its float64 formula, element by element."""

import contextlib
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from unittest import mock

import numpy as np
import torch

import corekernels as ck
from corekernels.runtime import driver, execute
from corekernels.runtime.op import OPS
from corekernels.runtime.views import FLOATS, Spec, numpy_dtype
from tests.targets import bits

F32, F16, BF16 = FLOATS
# The largest step between neighbouring values, relative to them. float32 allows for long sums.
STEP = {F32: 2e-5, F16: 2.0**-10, BF16: 2.0**-7}
LAYOUTS = ("dense", "offset", "padded", "transposed", "flipped", "broadcast")


@dataclass(frozen=True)
class Input:
    shape: tuple
    fill: Callable = lambda rng, shape: rng.standard_normal(shape)
    dtype: str | None = None  # by default the case's
    layout: str = "dense"


def normal(*shape, mean=0.0, std=1.0, **more):
    return Input(shape, lambda rng, shape: rng.normal(mean, std, shape), **more)


def integers(*shape, below, padding=None, dtype="int64", **more):
    """Indices in range(below); every third is `padding`, if that is given."""

    def fill(rng, shape):
        values = rng.integers(0, below, shape)
        if padding is not None:
            values.flat[1::3] = padding
        return values

    return Input(shape, fill, dtype, **more)


@dataclass(frozen=True)
class Case:
    """One call of `corekernels.<op>`. The first case of each op also serves the torch tests.

    `formula(r, **inputs, **options)` gives the results from float64 tensors; `r(x)` rounds to the
    case's dtype, with derivative 1. Each dtype costs the emulator a build of each kernel.
    """

    op: str
    name: str
    formula: Callable
    inputs: dict
    options: dict = field(default_factory=dict)
    dtypes: tuple = (BF16,)
    slack: float = 0  # steps of the case's dtype to allow for values rounded along the way
    arch: int = 90  # to emulate
    wrt: tuple | None = None
    uneven: bool = False  # whether a gradient's rows differ so in size that slack must follow each
    gradient_slack: float = 0  # for the gradients, if they need more than `slack`

    def __str__(self):
        return f"{self.op}-{self.name}"

    def but(self, name, **changes):
        return replace(self, name=name, **changes)

    def laid_out(self, layout, *names, **changes):
        inputs = {n: replace(i, layout=layout) if n in names else i for n, i in self.inputs.items()}
        return self.but(f"{self.name}-{layout}", inputs=inputs, **changes)

    @property
    def gradients(self):
        """The inputs whose gradients the case asks for."""
        wanted = OPS[self.op].differentiable if self.wrt is None else self.wrt
        return tuple(name for name in wanted if name in self.inputs)

    def values(self, dtype):
        rng, values = np.random.default_rng(zlib.crc32(str(self).encode())), {}
        for name, given in self.inputs.items():
            value = np.asarray(given.fill(rng, given.shape))
            if given.layout == "broadcast":
                value = np.broadcast_to(value[:1], value.shape)
            values[name] = value.astype(numpy_dtype(given.dtype or dtype))
        return values


def strided(shape, layout):
    """(size, offset, strides) of an array in one of LAYOUTS, with room around it."""
    size, strides = int(np.prod(shape)), Spec(shape, F32).strides
    if layout == "dense" or not shape or not size:
        return size, 0, strides
    if layout == "padded":
        wide = Spec((*shape[:-1], shape[-1] + 8), F32)
        return int(np.prod(wide.shape)), 8, wide.strides
    return {
        "offset": (size + 2, 1, strides),
        "transposed": (size, 0, Spec(shape[::-1], F32).strides[::-1]),
        "flipped": (size, size - 1, tuple(-s for s in strides)),
        "broadcast": (size, 0, (0, *strides[1:])),
    }[layout]


class Placed:
    """An array on a target, inside a buffer whose other bytes are poisoned."""

    def __init__(self, target, value, layout="dense"):
        size, offset, strides = strided(value.shape, layout)
        self.before = np.full(size, -1, bits(value).dtype)
        self._inside = lambda flat: np.ndarray(
            value.shape,
            flat.dtype,
            flat,
            offset * flat.itemsize,
            [s * flat.itemsize for s in strides],
        )
        self._inside(self.before)[...] = bits(value)
        self.target, self.buffer = target, target.put(self.before.view(value.dtype))
        self.array = target.window(self.buffer, value.shape, offset, strides)

    def assert_unchanged(self, inside=True):
        now = bits(self.target.get(self.buffer))
        if not inside:
            self._inside(now)[...] = self._inside(self.before)
        np.testing.assert_array_equal(now, self.before, "the call wrote where it must not")


def function(op, suffix=""):
    """An op's function. That of a private op is beside its declaration."""
    return getattr(sys.modules[OPS[op].__module__] if op.startswith("_") else ck, op + suffix)


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple) else (results,)


def rounder(dtype):
    kind = getattr(torch, dtype)
    return lambda x: (
        x + (x.to(kind).double() - x).detach().nan_to_num(0, 0, 0) if dtype != F32 else x
    )


def exact(value):
    """A float64 or int64 tensor."""
    return torch.tensor(value.astype(np.int64 if value.dtype.kind in "iub" else np.float64))


def assert_close(got, expected, name="", slack=0.0):
    """Each element is within a step of its dtype, plus `slack` of itself and of a typical one."""
    expected = (
        expected.detach().numpy() if isinstance(expected, torch.Tensor) else np.asarray(expected)
    )
    assert got.shape == expected.shape, f"{name} has shape {got.shape}, not {expected.shape}"
    if got.dtype.name not in STEP:
        got = got.view(np.uint8) if got.dtype.name.startswith("float8") else got  # as in CuPy
        return np.testing.assert_array_equal(got, expected, name)
    finite = expected[np.isfinite(expected)].astype(np.float64)
    typical = np.sqrt(np.mean(finite**2)) if finite.size else 0
    smallest = 2.0**-24 if got.dtype.name == F16 else 1e-37
    with np.errstate(over="ignore"):
        overflows = np.isinf(expected.astype(got.dtype))
    np.testing.assert_allclose(
        got.astype(np.float64),
        np.where(overflows, np.copysign(np.inf, expected), expected),
        rtol=STEP[got.dtype.name] + slack,
        atol=(1e-5 + slack) * typical + smallest,
        err_msg=name,
    )


def assert_rows_close(got, expected, name, slack):
    """Each element is within `slack` of its row's largest, or of a typical one if that is more."""
    size = np.maximum(abs(expected).max(-1, keepdims=True), np.sqrt(np.mean(expected**2))) + 1e-30
    np.testing.assert_allclose(got / size, expected / size, rtol=0, atol=slack, err_msg=name)


def incoming(case, results):
    """Random gradients for the results that carry one, as NumPy arrays."""
    rng, op = np.random.default_rng(1), OPS[case.op]
    carried = [r for name, r in zip(op.results, results, strict=False) if name not in op.metrics]
    return [
        (rng.standard_normal(r.shape) if r.ndim else np.array(0.7)).astype(r.dtype) for r in carried
    ]


def check_against_formula(case, dtype, values, results, grads=(), gradients=None):
    """Compare NumPy results, and the gradients by name that `grads` led to, with the formula's."""
    tensors = {name: exact(value) for name, value in values.items()}
    leaves = [tensors[name].requires_grad_() for name in gradients or ()]
    expected = as_tuple(case.formula(rounder(dtype), **tensors, **case.options))
    slack = case.slack * STEP[dtype]
    for name, got, want in zip(OPS[case.op].results, results, expected, strict=False):
        assert (got is None) == (want is None), name
        if got is not None:
            assert_close(got, want, name, slack)
    if gradients:
        slack = max(case.slack, case.gradient_slack) * STEP[dtype]
        total = sum((out * exact(g)).sum() for out, g in zip(expected, grads, strict=False))
        total = total + sum(leaf[:0].sum() for leaf in leaves if leaf.ndim)  # if nothing is used
        wanted = torch.autograd.grad(total, leaves, materialize_grads=True)
        for (name, got), want in zip(gradients.items(), wanted, strict=True):
            assert got.dtype == values[name].dtype
            if case.uneven and got.dtype.name != F32 and got.size:
                assert_rows_close(got, want.numpy(), "d" + name, 2 * slack)  # rounded each way
            else:
                assert_close(got, want, "d" + name, slack)


def run(case, values, target):
    """Forward and backward on a target: (results, incoming gradients, gradients by name)."""
    op = OPS[case.op]
    placed = {
        name: Placed(target, value, case.inputs[name].layout) for name, value in values.items()
    }
    arguments = {name: item.array for name, item in placed.items()} | case.options
    if case.gradients:
        found, saved = function(case.op, "_forward")(**arguments, wrt=case.wrt)
    else:
        found = function(case.op)(**arguments)
    results = [r if r is None else target.get(r) for r in as_tuple(found)]
    grads, gradients = [], {}
    if case.gradients:
        grads = incoming(case, results)
        placed |= {i: Placed(target, g) for i, g in enumerate(grads)}
        found = function(case.op, "_backward")(saved, *(placed[i].array for i in range(len(grads))))
        named = zip(op.differentiable, as_tuple(found), strict=True)
        gradients = {name: target.get(g) for name, g in named if g is not None}
        assert set(gradients) == set(case.gradients)
    for name, item in placed.items():
        item.assert_unchanged(inside=name not in op.mutates)
    return results, grads, gradients


@contextlib.contextmanager
def small_card():
    """Plan for the GPU as for the emulator, whose two multiprocessors even a case fills."""
    execute.forget()
    try:
        with mock.patch.object(driver.cuda_device(0), "multiprocessors", 2):
            yield
    finally:
        execute.forget()


def assert_same_bits(first, second):
    for a, b in zip(first, second, strict=True):
        assert (a is None) == (b is None)
        if a is not None:
            np.testing.assert_array_equal(bits(a), bits(b))

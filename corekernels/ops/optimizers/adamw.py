"""AdamW on lists of arrays."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from corekernels.runtime import checks
from corekernels.runtime.lists import call_with_lists
from corekernels.runtime.op import Arrays, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import VECTOR_BYTES, Array, Spec, View, dtype_name

from . import host
from .gradient_norm import sum_squares
from .lists import Item, flattened, launches
from .settings import COLUMNS, Hyperparameters, rates

_kernel = kernels(__file__, "adamw.cu")

_THREADS, _PACKS = 256, 1
_FACTOR_THREADS, _FACTORS = 512, 448  # the weights of a launch, for which its arguments have room
_FACTOR_WORDS = 12  # sizeof(Factors) / 4
_LARGEST = 3.4e38  # about that of float32
_LISTS = ("weights", "grads", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs")
_CAUSES = {
    "size_flag": "lr, eps and weight_decay must be finite and at least 0, got {number}",
    "beta_flag": "betas must be at least 0 and below 1, got {number}",
    "scale_flag": "grad_scale must be finite and above 0, got {number}",
    "step_flag": "step must be at least 0, got {number}",
}


class _Weight(NamedTuple):
    arrays: dict[str, Any]
    """By the names of the lists that they came from."""
    group: int
    place: int
    stochastic: bool


@dataclass(frozen=True)
class AdamW(Hyperparameters):
    """One call serves all of an optimizer's groups, so all are checked before any is written.

    If `settings` is given, its rows replace the hyperparameters. If `squares` is, it replaces the
    sum of the squares of `grads`.
    """

    step: int
    seed: int
    max_grad_norm: float
    clips: bool
    amsgrad: tuple[int, ...]
    """The groups whose weights have a maximum, in turn, in `max_exp_avg_sqs`."""
    stochastic: tuple[int, ...]
    """The groups that round at random."""
    groups: tuple[int, ...] | None
    """Each weight's group. By default 0."""
    places: tuple[int, ...] | None
    """Each weight's index in `steps`, which also selects its noise. By default, its own."""

    name = "adamw"
    inputs = (*_LISTS, "steps", "lr_array", "grad_scale", "found_inf", "settings", "squares")
    lists = _LISTS
    optional = inputs[4:]
    mutates = ("weights", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs", "steps")
    results = ("grad_norm",)
    reads_indices = True

    def _weights(self, t: Arrays) -> Iterator[_Weight]:
        maxima = iter(t.max_exp_avg_sqs or ())
        for at, four in enumerate(zip(t.weights, t.grads, t.exp_avgs, t.exp_avg_sqs, strict=True)):
            arrays, group = (
                dict(zip(_LISTS, four)),
                self.groups[at] if self.groups else 0,
            )
            if group in self.amsgrad:
                arrays["max_exp_avg_sqs"] = next(maxima)
            stochastic = group in self.stochastic and dtype_name(four[0].dtype) == "bfloat16"
            yield _Weight(arrays, group, self.places[at] if self.places else at, stochastic)

    def check(self, t: Arrays) -> Outputs:
        count = len(t.weights)
        maxima = sum(group in self.amsgrad for group in self.groups or (0,) * count)
        for name, needed in zip(_LISTS[1:], (count, count, count, maxima), strict=True):
            if (got := len(getattr(t, name) or ())) != needed:
                raise ValueError(
                    f"{name} must hold {needed} arrays, one for each weight, got {got}"
                )
        for at, weight in enumerate(self._weights(t)):
            shape, why = weight.arrays["weights"].shape, f"to match weights[{at}]"
            for name, spec in weight.arrays.items():
                checks.array(f"{name}[{at}]", spec, shape=shape, why=why)
        shape = None if self.places else (count,)
        checks.array("step", t.steps, dtypes=("float32",), shape=shape, why="to match weights")
        checks.single("grad_scale", t.grad_scale)
        checks.single("found_inf", t.found_inf)
        checks.single("lr", t.lr_array)
        self.check_hyperparameters()
        checks.number("step", self.step, least=1)
        checks.number("max_grad_norm", self.max_grad_norm, above=0)
        return {"grad_norm": Spec((), "float32") if self.clips else None}

    def forward(self, p: Plan, t: Arrays) -> None:
        weights = list(self._weights(t))
        self._plan_updates(p, weights, self._plan_factors(p, t, weights))

    def _plan_updates(self, p: Plan, weights: Sequence[_Weight], factors: View) -> None:
        items = []
        for row, (arrays, _, _, stochastic) in enumerate(weights):
            if arrays["weights"].size:
                vec = VECTOR_BYTES // arrays["weights"].itemsize
                amsgrad = "max_exp_avg_sqs" in arrays
                constants = {"VEC": vec, "AMSGRAD": amsgrad, "STOCHASTIC": stochastic}
                views = flattened(arrays, reorder=not stochastic)  # noise goes by row-major index
                items.append(Item(views, {"rows": row}, constants, _THREADS * _PACKS * vec))
        for blocks, lists in launches(items):
            p.launch(
                _kernel("adamw_update"),
                blocks,
                _THREADS,
                PACKS=_PACKS,
                factors=factors,
                **lists,
            )

    def _plan_factors(self, p: Plan, t: Arrays, weights: Sequence[_Weight]) -> View:
        settings, squares = t.settings, t.squares
        if settings is None:
            settings = p.empty((1, len(COLUMNS)), "float32")
            self.fill(p, settings[0], t.lr_array)
        if self.clips and squares is None:
            squares = p.empty((), "float32")
            sum_squares(p, t.grads, t.grad_scale, squares)
        factors = p.empty((len(weights), _FACTOR_WORDS), "float32")
        owners = [weight.group << 32 | weight.place for weight in weights] + [0] * _FACTORS
        flags: Any = {name: p.error_flag(cause) for name, cause in _CAUSES.items()}
        for start in range(0, len(weights), _FACTORS):
            own = slice(start, start + _FACTORS)
            p.launch(
                _kernel("adamw_factors"),
                1,
                _FACTOR_THREADS,
                shared=2 * _FACTOR_THREADS,
                factors=factors[own],
                owners=tuple(owners[own]),
                settings=settings.read_only(),
                steps=t.steps,
                step=self.step,
                seed=self.seed,
                grad_scale=t.grad_scale,
                found_inf=t.found_inf,
                squares=squares and squares.read_only(),
                max_grad_norm=self.max_grad_norm,
                grad_norm=t.grad_norm,
                **flags,
            )
        return factors.read_only()

    def forward_numpy(self, t: Arrays) -> None:
        settings = self.row(t.lr_array)[None] if t.settings is None else t.settings
        scale, clip = host.value_or(t.grad_scale, 1), 1.0
        if self.clips:
            squares = host.sum_squares(t.grads, t.grad_scale) if t.squares is None else t.squares
            t.grad_norm[...] = norm = np.sqrt(np.float64(squares))
            clip = np.minimum(float(np.float32(self.max_grad_norm)) / (norm + 1e-6), 1)
        if host.value_or(t.found_inf, 0):
            return
        checks.number("lr", host.value_or(t.lr_array, 0), least=0, most=_LARGEST)
        checks.number("grad_scale", scale, above=0, most=_LARGEST)
        checks.number("step", None if t.steps is None else t.steps.min(initial=0), least=0)
        factors = functools.cache(lambda group, n: host.factors(settings[group], n, scale, clip))
        for arrays, group, place, stochastic in self._weights(t):
            step = self.step
            if t.steps is not None:
                t.steps[place] += 1
                step = int(min(t.steps[place], 2**62)) if t.steps[place] >= 1 else 1
            key = host.noise_key(self.seed, place, step) if stochastic else None
            host.update(list(arrays.values()), factors(group, step), key)


def adamw(
    weights: Sequence[Array],
    grads: Sequence[Array],
    exp_avgs: Sequence[Array],
    exp_avg_sqs: Sequence[Array],
    step: int | Array,
    *,
    lr: float | Array = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    max_exp_avg_sqs: Sequence[Array] | None = None,
    maximize: bool = False,
    max_grad_norm: float | None = None,
    stochastic_rounding: bool = False,
    seed: int = 0,
    grad_scale: Array = None,
    found_inf: Array = None,
) -> Array:
    """Take one AdamW step on a list of weights, in place.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        w = w * (1 - lr * weight_decay)
            - lr / (1 - beta1**step) * m / (sqrt(v / (1 - beta2**step)) + eps)

    Computes in float32 and rounds each value once. The gradients are only read. Any array may
    have any floating dtype and any strides. A refused call changes nothing.

    Args:
        weights: A list of arrays on one device.
        grads: Their gradients.
        exp_avgs, exp_avg_sqs: Their moments m and v, which start as zeros.
        step: The number of this step, from 1. Or a float32 array of shape (len(weights),) with
            the steps that each weight has taken, which starts as zeros and is advanced in place.
        lr: A number, or an array of one element, which is read on the device.
        max_exp_avg_sqs: For AMSGrad: the largest v so far, which then divides in place of v.
        maximize: Step up the gradient.
        max_grad_norm: Scale the gradients by min(1, max_grad_norm / (norm + 1e-6)), where norm
            is that of them all together.
        stochastic_rounding: Round bfloat16 weights, and their v if it is bfloat16, up or down at
            random and without bias, so that changes too small for the dtype still add up.
        seed: With the step, a weight's place in the list and an element's index, decides that.
        grad_scale: An array of one element by which the gradients are first divided.
        found_inf: An array of one element. Unless it is 0, nothing changes.

    Returns:
        With `max_grad_norm`, the gradients' norm before clipping, as a float32 array of no axes.
        Else None.

    Example:
        >>> w, m, v = np.float32([[1, 1], [0, 0], [0, 0]])
        >>> adamw([w], [np.float32([3, -4])], [m], [v], 1, lr=0.5, weight_decay=0, max_grad_norm=1)
        array(5., dtype=float32)
        >>> w.round(3)
        array([0.5, 1.5], dtype=float32)
    """
    try:
        (step, steps), (lr, lr_array) = _number_or_array("step", step), _number_or_array("lr", lr)
        checked = rates(betas) | clipping(max_grad_norm)
        stochastic = checks.option("stochastic_rounding", stochastic_rounding, "bool")
    except (TypeError, ValueError) as error:
        raise type(error)(f"adamw: {error}") from None
    options = AdamW.options(
        lr=lr,
        eps=eps,
        weight_decay=weight_decay,
        maximize=maximize,
        step=step,
        seed=seed,
        amsgrad=() if max_exp_avg_sqs is None else (0,),
        stochastic=(0,) if stochastic else (),
        groups=None,
        places=None,
        **checked,
    )
    lists = (weights, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs)
    return call_with_lists(
        AdamW, (*lists, steps, lr_array, grad_scale, found_inf, None, None), options
    )[0]


def clipping(max_grad_norm: Any) -> dict[str, Any]:
    """The op's options for it. An infinite limit only measures the norm."""
    if isinstance(max_grad_norm, float) and max_grad_norm == math.inf:
        return {"max_grad_norm": _LARGEST, "clips": True}
    limit = checks.option("max_grad_norm", max_grad_norm, "float | None")
    checks.number("max_grad_norm", limit, above=0)
    return {"max_grad_norm": limit or _LARGEST, "clips": limit is not None}


def _number_or_array(name: str, value: Any) -> tuple[Any, Array]:
    if isinstance(value, numbers.Number):
        return value, None
    if not (hasattr(value, "shape") or hasattr(value, "__dlpack__")):
        raise TypeError(f"{name} must be a number or an array, got {type(value).__name__}")
    return 1, value

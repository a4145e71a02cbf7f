"""A norm and the dense op after it, as one autograd node that does not keep the norm's result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import corekernels as ck
from corekernels.ops.norms.rms_norm import FusedAddRmsNorm, RmsNorm
from corekernels.runtime import gradients
from corekernels.runtime.gradients import run_stage, spec_of
from corekernels.runtime.op import Op
from corekernels.runtime.views import dtype_name


class Layers(NamedTuple):
    """A call of an op of linear layers, but for its first array."""

    op: type[Op]
    arrays: Sequence[Tensor | None]
    options: tuple[Any, ...]
    """All but the last, which is the dtype of the products."""
    adds_input: bool = False
    """Whether the norm's input is one more array: the residual."""


def product_dtype(x: Tensor, linears: Sequence[Any]) -> torch.dtype | None:
    """The dtype in which these layers would multiply x, or None if they would refuse it."""
    if torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    given = (t for linear in linears for t in (linear.weight, linear.bias) if t is not None)
    return x.dtype if all(t.dtype == x.dtype for t in given) else None


class _NormThenLayers(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, settings: tuple[Any, ...], x: Tensor, branch: Any, gain: Tensor, *arrays: Any
    ) -> tuple[Tensor, ...]:
        norm, op, options, adds_input = ctx.settings = settings
        if branch is None:
            y, rstd = run_stage(RmsNorm.forward_stage, (x, gain), tuple(norm.values()), ("x",))
        else:
            stage, given = FusedAddRmsNorm.forward_stage, (x, branch, gain)
            y, x, rstd = run_stage(stage, given, (*norm.values(), True), ("x",))
        inputs = (y, *arrays, x if adds_input else None)[: len(op.inputs)]
        needs = (any(ctx.needs_input_grad[1:4]), *ctx.needs_input_grad[4:])
        each = zip(op.inputs, inputs, needs, strict=False)
        ctx.wants = {name: spec_of(array) for name, array, needed in each if needed}
        outputs = run_stage(op.forward_stage, inputs, options, tuple(ctx.wants))
        named = dict(zip(op.inputs + op.forward_stage.outputs, (*inputs, *outputs), strict=True))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, gain, rstd, *(named[name] for name in op.saves[1:]))
        return tuple(outputs[: len(op.results)]) + (() if adds_input else (x,))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        norm, op, options, _ = ctx.settings
        s, gain, rstd, *kept = ctx.saved_tensors
        needs, ds = ctx.needs_input_grad, grads[-1]
        y = ck.rms_norm(s, gain, **norm) if any(needs[4:]) else s  # else only its shape counts
        wants = [ctx.wants.get(name) for name in op.differentiable]
        found = gradients.backward(
            run_stage, op, options, wants, grads[: len(op.results)], (y, *kept)
        )
        del y
        wants = [spec_of(s), None, spec_of(gain) if needs[3] else None]
        dx = dgain = None
        if any(needs[1:4]):
            arrays = (found[0], ds), (s, gain, rstd)
            dx, _, dgain = gradients.backward(
                run_stage, FusedAddRmsNorm, (*norm.values(), True), wants, *arrays
            )
        named = dict(zip(op.differentiable, found, strict=True))
        rest = (named.get(name) for name in op.inputs[1 : len(needs) - 3])
        return None, dx, dx if needs[2] else None, dgain, *rest


def normalise_then(
    x: Tensor,
    branch: Tensor | None,
    gain: Tensor,
    norm: dict[str, Any],
    layers: Layers,
    dtype: torch.dtype,
) -> Sequence[Tensor]:
    """The op's results for the norm of x + branch, and then that sum, unless the op adds it.

    `norm` has the options of `rms_norm`, in their order.
    """
    settings = (norm, layers.op, (*layers.options, dtype_name(dtype)), layers.adds_input)
    return _NormThenLayers.apply(settings, x, branch, gain, *layers.arrays)

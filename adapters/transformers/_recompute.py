"""A norm or gated activation with the linear layers after it, which do not keep their input.

A linear layer needs its input only for its weight's gradient. So backward first finds the input's
gradient, and the kernel that takes this further writes the input again on the way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

import corekernels as ck
from corekernels.adapters.torch._internals import transforms_active
from corekernels.ops.activations.gated_replay import _gated_replay
from corekernels.ops.norms.rms_norm_replay import _rms_norm_replay
from corekernels.runtime.op import OPS

from ._linears import plain_linear


def worthwhile(linears: Sequence[Any]) -> bool:
    """Whether these modules would keep their input, and a node of ours may stand in for them."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return False
    if transforms_active() or not all(map(plain_linear, linears)):
        return False
    return any(linear.weight.requires_grad for linear in linears)


def _parameters(linears: Sequence[Any]) -> list[Tensor | None]:
    """Each layer's weight and bias, as autocast would pass them on."""
    tensors = [t for linear in linears for t in (linear.weight, linear.bias)]
    device = tensors[0].device.type
    if not torch.is_autocast_enabled(device):
        return tensors
    return [t if t is None else t.to(torch.get_autocast_dtype(device)) for t in tensors]


def _input_gradient(like: Tensor, grads: Sequence[Any], weights: Sequence[Tensor]) -> Tensor:
    """The products add it up themselves. In place, they are also out of autocast's reach."""
    pairs = [(g, w) for g, w in zip(grads, weights, strict=True) if g is not None]
    total = weights[0].new_empty(like.shape) if pairs else weights[0].new_zeros(like.shape)
    for at, (g, weight) in enumerate(pairs):
        _rows(total).addmm_(_rows(g), weight, beta=min(at, 1))
    return total


def _parameter_gradients(x: Tensor, grads: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
    found: list[Any] = []
    for g, needs_weight, needs_bias in zip(grads, needs[::2], needs[1::2], strict=True):
        found.append(_rows(g).T @ _rows(x) if needs_weight and g is not None else None)
        found.append(_rows(g).sum(0) if needs_bias and g is not None else None)
    return found


def _rows(x: Tensor) -> Tensor:
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


class _NormProject(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, options: dict[str, Any], x: Tensor, branch: Any, gain: Tensor, *parameters: Any
    ) -> tuple[Tensor, ...]:
        if branch is None:
            y, saved = ck.rms_norm_forward(x, gain, **options)
        else:
            (y, x), saved = ck.fused_add_rms_norm_forward(x, branch, gain, **options)
        weights, biases = parameters[::2], parameters[1::2]
        ctx.set_materialize_grads(False)
        ctx.options = {name: options[name] for name in ("offset", "round_before_weight")}
        ctx.save_for_backward(*saved._saved, *weights)
        narrow = y.to(weights[0].dtype) if torch.is_autocast_enabled(y.device.type) else y
        return x, y, *(F.linear(narrow, w, b) for w, b in zip(weights, biases, strict=True))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, ds: Any, direct: Any, *grads: Any) -> tuple[Any, ...]:
        s, gain, rstd, *weights = ctx.saved_tensors
        dy, needs = _input_gradient(s, grads, weights), ctx.needs_input_grad
        if direct is not None:
            dy += direct
        y, dx, dgain = _rms_norm_replay(s, gain, rstd, dy, ds, **ctx.options)
        return None, dx, dx if needs[2] else None, dgain, *_parameter_gradients(y, grads, needs[4:])


def normalise_and_project(
    x: Tensor, branch: Tensor | None, gain: Tensor, options: dict[str, Any], linears: Sequence[Any]
) -> Sequence[Tensor]:
    """x + branch, its norm, and each layer's result for that norm."""
    return _NormProject.apply(options, x, branch, gain, *_parameters(linears))


class _GateProject(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: str, gate: Tensor, up: Tensor, weight: Tensor, bias: Any) -> Tensor:
        ctx.activation = OPS[op].activation  # type: ignore[attr-defined]
        ctx.save_for_backward(gate, up, weight)
        # A view, which this is with a bias, could not be changed in place by a hook.
        return F.linear(getattr(ck, op)(gate, up), weight, bias).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, g: Tensor) -> tuple[Any, ...]:
        gate, up, weight = ctx.saved_tensors
        dy = _input_gradient(gate, [g], [weight])
        y, dgate, dup = _gated_replay(gate, up, dy, activation=ctx.activation)
        return None, dgate, dup, *_parameter_gradients(y, [g], ctx.needs_input_grad[3:])


def gate_and_project(op: Callable[..., Tensor], gate: Tensor, up: Tensor, linear: Any) -> Tensor:
    """`linear(op(gate, up))`, where `op` is `swiglu` or `geglu`."""
    return _GateProject.apply(op.__name__, gate, up, *_parameters([linear]))

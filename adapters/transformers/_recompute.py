"""Linear layers that keep the recipe for their input instead of the input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._binding import bare, supported


class Recipe(NamedTuple):
    """A tensor as `function(*sources)`, where backward keeps the sources in any case."""

    function: Callable[..., Tensor]
    sources: tuple[Tensor, ...]


class _Project(torch.autograd.Function):
    """Takes x, its recipe, then a weight and a bias for each layer."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, recipe: Recipe, *parameters: Tensor) -> tuple[Tensor, ...]:
        weights, biases = parameters[::2], parameters[1::2]
        ctx.function, ctx.shape = recipe.function, x.shape
        ctx.save_for_backward(*weights, *recipe.sources)
        return tuple(F.linear(x, w, b) for w, b in zip(weights, biases, strict=True))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad
        weights, sources = saved[: len(grads)], saved[len(grads) :]
        rows = [g.flatten(0, -2) for g in grads]
        x = ctx.function(*sources).to(weights[0].dtype).flatten(0, -2)
        found: list[Tensor | None] = []
        for g, needs_weight, needs_bias in zip(rows, needs[2::2], needs[3::2], strict=True):
            found += (g.T @ x if needs_weight else None, g.sum(0) if needs_bias else None)
        if not needs[0]:
            return None, None, *found
        # x is used up, so its memory takes its gradient, which the products themselves add up.
        for at, (g, weight) in enumerate(zip(rows, weights, strict=True)):
            x.addmm_(g, weight, beta=min(at, 1))
        return x.view(ctx.shape), None, *found


def plain_linear(module: Any, usable: Callable[..., bool] = supported) -> bool:
    return type(module) is nn.Linear and bare(module) and usable(module.weight, module.bias)


def worthwhile(linears: Sequence[Any]) -> bool:
    """Whether these modules would keep their input, and `project` may stand in for them."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return False
    if torch._C._are_functorch_transforms_active() or not all(map(plain_linear, linears)):
        return False
    return any(linear.weight.requires_grad for linear in linears)


def project(x: Tensor, recipe: Recipe | None, linears: Sequence[Any]) -> Sequence[Tensor]:
    """Each of the modules applied to x."""
    if recipe is None or x.ndim < 2 or not worthwhile(linears):
        return [linear(x) for linear in linears]
    tensors = [x, *(t for linear in linears for t in (linear.weight, linear.bias))]
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        tensors = [t if t is None else t.to(dtype) for t in tensors]
    return _Project.apply(tensors[0], recipe, *tensors[1:])

"""What an optimizer's step needs of DTensors. Each rank updates its own shards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from corekernels.ops.optimizers.gradient_norm import _squared_norm


def local(name: str, tensor: Tensor, param: Any, is_gradient: bool = False) -> Tensor:
    """This rank's part of a parameter, or of its gradient or state."""
    if not isinstance(tensor, DTensor) or tensor.device_mesh != param.device_mesh:
        raise TypeError(f"AdamW: {name} must be a DTensor on its parameter's mesh")
    if tensor is param and any(placement.is_partial() for placement in param.placements):
        raise ValueError(
            f"AdamW: a parameter must be sharded or replicated, got {param.placements}"
        )
    if tensor.placements == param.placements:
        part = tensor.to_local()
    elif is_gradient:  # as tensor parallelism leaves that of a norm's weight
        part = tensor.redistribute(placements=param.placements).to_local()
    else:
        raise ValueError(
            f"AdamW: {name} must be placed like its parameter, {param.placements}, "
            f"got {tensor.placements}"
        )
    return part.wait() if hasattr(part, "wait") else part


def whole_squares(
    params: Sequence[Tensor], grads: Sequence[Tensor], scale: Tensor | None
) -> Tensor:
    """The squared norm of the gradients of which `grads` are this rank's parts.

    Shards are summed over their ranks. Replicas and plain tensors count once.
    """
    alike: dict[Any, list[Tensor]] = {}
    for param, grad in zip(params, grads, strict=True):
        spread = None
        if isinstance(param, DTensor):
            placements = (p if p.is_replicate() else Partial() for p in param.placements)
            spread = (param.device_mesh, tuple(placements))
        alike.setdefault(spread, []).append(grad)
    sums = []
    for spread, parts in alike.items():
        own = _squared_norm(parts, scale)
        sums.append(DTensor.from_local(own, *spread).full_tensor() if spread else own)
    return torch.stack([each.to(grads[0].device) for each in sums]).sum()

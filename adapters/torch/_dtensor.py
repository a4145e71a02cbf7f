"""Ops on DTensors: each rank runs the op on its own rows, as `Op.row_wise` declares them.

A plain tensor beside a DTensor is taken to be whole, and equal on all ranks. All communication
goes through DTensor's own differentiable steps, so each gradient is of its input's kind.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from corekernels.ops.losses.distribution_loss import DistributionLoss
from corekernels.ops.losses.fused_linear_cross_entropy import FusedLinearCrossEntropy
from corekernels.ops.losses.label_loss import LabelLoss
from corekernels.runtime.backend import call as call_locally
from corekernels.runtime.op import Arrays, Op
from corekernels.runtime.views import Array, Spec

from . import _sharded_losses
from ._backend import name_of
from ._mesh import Cut


def call(op: type[Op], arrays: Sequence[Array], options: tuple[Any, ...]) -> Sequence[Array]:
    mesh = _common_mesh(op, arrays)
    # Checking the whole arrays makes all ranks raise alike, before any of them waits for another.
    with op.forward_stage.named_errors():
        # torch.compile can't trace the checks of the options; its fake kernels run them.
        declared = op(*options) if torch.compiler.is_compiling() else op.with_options(options)
        given = [t if t is None else Spec(tuple(t.shape), name_of(t.dtype)) for t in arrays]
        specs = op.forward_stage.check(declared, given, ())
    whole = dict(zip(op.inputs, arrays, strict=True))
    leaders = [whole[name] for name in op.row_wise if isinstance(whole[name], DTensor)]
    head = whole["weight"] if op is FusedLinearCrossEntropy else None
    classes = _shards(head, (0,), mesh.ndim)
    axes = declared.row_axes(whole[op.row_wise[0]].ndim)
    rows = _shards(leaders[0] if leaders else None, axes, mesh.ndim)
    # Where both are cut, it is the rows that are gathered: they are far smaller than the head.
    rows = tuple(Replicate() if c.is_shard() else r for r, c in zip(rows, classes, strict=True))
    cut = Cut(mesh, rows, classes)

    layouts = {"weight": classes, "bias": classes} | dict.fromkeys(op.row_wise, rows)
    t = Arrays(**{name: cut.piece(array, layouts.get(name)) for name, array in whole.items()})
    if isinstance(declared, LabelLoss):
        found = _sharded_losses.label_loss(declared, t, cut, 0 if head is None else head.shape[0])
    elif isinstance(declared, DistributionLoss):
        found = _sharded_losses.distribution_loss(declared, t, cut)
    else:
        found = call_locally(op, tuple(getattr(t, name) for name in op.inputs), options)
    results = zip(found[: len(op.results)], specs, strict=False)
    return [_joined(cut, piece, spec) if leaders else piece for piece, spec in results]


def _common_mesh(op: type[Op], arrays: Sequence[Array]) -> Any:
    if not op.row_wise or op.mutates:
        raise TypeError(
            f"{op.name}: this op takes no DTensor; pass to_local() if each shard is a whole "
            "problem, or else full_tensor()"
        )
    if len(arrays) > len(op.inputs):
        raise TypeError(f"{op.name}: out can't be used with a DTensor")
    named = [(n, t) for n, t in zip(op.inputs, arrays, strict=True) if isinstance(t, DTensor)]
    first, mesh = named[0][0], named[0][1].device_mesh
    for name, t in named[1:]:
        if t.device_mesh != mesh:
            raise ValueError(
                f"{op.name}: {name} must be on the mesh of {first}, {mesh}, got {t.device_mesh}"
            )
    return mesh


def _shards(array: Array, axes: Sequence[int], mesh_axes: int) -> tuple[Any, ...]:
    """The placements of `array`, with all but its plain shards along `axes` made replicas."""
    if not isinstance(array, DTensor):
        return (Replicate(),) * mesh_axes
    return tuple(p if type(p) is Shard and p.dim in axes else Replicate() for p in array.placements)


def _joined(cut: Cut, piece: Array, spec: Spec | None) -> Array:
    if spec is None:
        return None
    if not spec.shape:
        joined = DTensor.from_local(piece, cut.mesh, cut.replicas)
    else:
        shape = torch.Size(spec.shape)
        joined = DTensor.from_local(piece, cut.mesh, cut.rows, shape=shape, stride=spec.strides)
    if joined.requires_grad and not torch.compiler.is_compiling():
        joined.register_hook(cut.distributed)  # the caller may hand backward a plain gradient
    return joined

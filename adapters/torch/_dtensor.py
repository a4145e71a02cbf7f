"""Ops on DTensors: each rank runs the op on its own rows, as `Op.row_wise` declares them.

A plain tensor beside a DTensor is taken to be whole, and equal on all ranks. All communication
goes through DTensor's own differentiable steps, so each gradient is of its input's kind.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from corekernels.runtime.op import Arrays, Op
from corekernels.runtime.views import Array, Spec

from ._backend import name_of
from ._mesh import Cut
from ._sharded_losses import with_a_sharded_head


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
    head = whole[op.class_wise[0]] if op.class_wise else None
    classes = _shards(head, (0,), mesh.ndim)
    shape = whole[op.row_wise[0]].shape
    rows = _shards(leaders[0] if leaders else None, declared.row_axes(len(shape)), mesh.ndim)
    # Where both are cut, it is the rows that are gathered: they are far smaller than the head.
    rows = tuple(Replicate() if c.is_shard() else r for r, c in zip(rows, classes, strict=True))
    cut = Cut(mesh, rows, classes)
    if head is not None and cut.cuts_classes:
        cut.over_classes = functools.partial(with_a_sharded_head, cut, head.shape[0])

    def placed(name: str, array: Any) -> Sequence[Any]:
        if name in op.class_wise:
            return classes
        return cut.placements(declared.cut_with(name, array.shape, shape))

    pieces = {n: t if t is None else cut.piece(t, placed(n, t)) for n, t in whole.items()}
    found = declared.on_pieces(Arrays(**pieces), cut)[: len(op.results)]
    if not leaders:
        return found
    return [
        None if spec is None else _joined(cut, piece, spec, placed(name, spec))
        for name, piece, spec in zip(op.results, found, specs)
    ]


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


def _joined(cut: Cut, piece: Array, spec: Spec, placements: Sequence[Any]) -> Array:
    shape = torch.Size(spec.shape)
    joined = DTensor.from_local(piece, cut.mesh, placements, shape=shape, stride=spec.strides)
    if joined.requires_grad and not torch.compiler.is_compiling():
        joined.register_hook(cut.distributed)  # the caller may hand backward a plain gradient
    return joined

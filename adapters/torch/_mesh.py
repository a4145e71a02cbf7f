"""How one call on DTensors is spread over a device mesh, and the exchanges that follow from it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from corekernels.runtime import backend
from corekernels.runtime.op import Cuts, Op
from corekernels.runtime.pieces import Pieces
from corekernels.runtime.views import Array, ceil_div


class Cut(Pieces):
    """Each axis of the mesh cuts the rows, cuts the classes of a head, or repeats the work."""

    def __init__(self, mesh: Any, rows: Sequence[Any], classes: Sequence[Any]) -> None:
        self.mesh, self.rows, self.classes = mesh, rows, classes
        self.replicas = (Replicate(),) * mesh.ndim
        self.cuts_rows = any(p.is_shard() for p in rows)
        self.cuts_classes = any(p.is_shard() for p in classes)

    def call(
        self, op: type[Op], arrays: tuple[Array, ...], options: tuple[Any, ...]
    ) -> Sequence[Array]:
        return backend.call(op, arrays, options)

    def constant(self, array: Tensor) -> Tensor:
        return array.detach().float()

    def placements(self, cuts: Cuts) -> list[Any]:
        """Those of an array that is cut with the rows."""
        dims = {row_axis: dim for dim, row_axis in enumerate(cuts) if row_axis is not None}
        return [
            Shard(dims[p.dim]) if p.is_shard() and p.dim in dims else Replicate() for p in self.rows
        ]

    def distributed(self, array: Array) -> Array:
        if array is None or isinstance(array, DTensor):
            return array
        return DTensor.from_local(array, self.mesh, self.replicas)

    def piece(self, array: Array, placements: Sequence[Any]) -> Array:
        """This rank's part of an input."""
        whole = not any(p.is_shard() for p in placements)
        if whole and not isinstance(array, DTensor) and not array.requires_grad:
            return array
        # Ranks that share an input but not their work each hold a part of its gradient.
        partial = [
            Partial() if p.is_replicate() and (r.is_shard() or c.is_shard()) else p
            for p, r, c in zip(placements, self.rows, self.classes, strict=True)
        ]
        moved = self.distributed(array).redistribute(self.mesh, placements)
        return moved.to_local(grad_placements=partial)

    def sum_over_rows(self, part: Tensor) -> Tensor:
        placements = [Partial() if p.is_shard() else p for p in self.rows]
        return DTensor.from_local(part, self.mesh, placements).full_tensor()

    def gather_over_classes(self, part: Tensor) -> Tensor:
        """`part` of each rank that holds other classes, stacked in the order of the classes."""
        placements = [Shard(0) if p.is_shard() else p for p in self.classes]
        return DTensor.from_local(part[None], self.mesh, placements).full_tensor()

    def class_range(self, classes: int, coordinate: Sequence[int]) -> tuple[int, int]:
        """The first class and the number of classes of the rank at `coordinate`."""
        first = 0
        for axis, placement in enumerate(self.classes):
            if placement.is_shard():
                size = ceil_div(classes, self.mesh.size(axis))
                before = min(size * coordinate[axis], classes)
                first, classes = first + before, min(size, classes - before)
        return first, classes

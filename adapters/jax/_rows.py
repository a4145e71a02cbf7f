"""Chooses the axes of a mesh that share out a call's rows, within what `Op.cut_with` allows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from jax.sharding import PartitionSpec

from corekernels.runtime.op import Cuts

Cut = Mapping[int, tuple[Any, ...]]
"""For an axis of the rows, the axes of the mesh that share it out."""


def mesh_axes(spec: PartitionSpec, axis: int) -> tuple[Any, ...]:
    entry = spec[axis] if axis < len(spec) else None
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def divides(mesh: Any, names: Sequence[Any], label: int, arrays: Sequence[Any]) -> bool:
    """Whether these axes of the mesh cut every (shape, labels) evenly along `label`."""
    count = math.prod(mesh.shape[name] for name in names)
    sizes = [shape[labels.index(label)] for shape, labels in arrays if label in labels]
    return all(size and size % count == 0 for size in sizes)


def follow(mesh: Any, specs: Sequence[PartitionSpec], arrays: Sequence[Any]) -> Cut:
    """Cut the rows as the arrays, each a (shape, labels), already are. The first has its way."""
    cut: dict[int, tuple[Any, ...]] = {}
    for spec, (_, labels) in zip(specs, arrays, strict=True):
        for axis, label in enumerate(labels):
            names = mesh_axes(spec, axis)
            free = label not in cut and not set(names) & set(used(cut))
            if label is not None and names and free and divides(mesh, names, label, arrays):
                cut[label] = names
    return cut


def used(cut: Cut) -> tuple[Any, ...]:
    return tuple(name for names in cut.values() for name in names)


def partition_spec(cut: Cut, labels: Cuts) -> PartitionSpec:
    return PartitionSpec(*(None if label is None else cut.get(label) for label in labels))

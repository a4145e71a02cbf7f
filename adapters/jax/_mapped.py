"""An op inside a `shard_map`: the caller's, or ours where the mesh is known while JAX traces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from corekernels.runtime.op import Arrays, Op
from corekernels.runtime.pieces import Pieces
from corekernels.runtime.views import Array, Spec

from . import _rows

Apply = Callable[[type[Op], Sequence[Array], tuple[Any, ...]], Sequence[Array]]


class _Pieces(Pieces):
    def __init__(self, apply: Apply, over: tuple[Any, ...]) -> None:
        self._apply, self._over, self.cuts_rows = apply, over, bool(over)

    def call(
        self, op: type[Op], arrays: tuple[Array, ...], options: tuple[Any, ...]
    ) -> Sequence[Array]:
        return self._apply(op, arrays, options)

    def sum_over_rows(self, part: Array) -> Array:
        return jax.lax.psum(part, self._over)

    def constant(self, array: Array) -> Array:
        return jax.lax.stop_gradient(array).astype("float32")


def exchanges(op: Op) -> bool:
    """Whether the op's devices exchange values, for which it must name the axes of a mesh."""
    return type(op).on_pieces is not Op.on_pieces


def varying_axes(arrays: Sequence[Array]) -> frozenset[Any]:
    """The axes of an enclosing `shard_map` along which any of the arrays differs."""
    kinds = [jax.typeof(array).manual_axis_type for array in arrays if array is not None]
    return frozenset().union(*(kind.varying for kind in kinds))


def vary(arrays: Sequence[Array], axes: frozenset[Any]) -> list[Array]:
    """Mark the arrays as differing along `axes`. In backward, this sums their gradients."""

    def marked(array: Array) -> Array:
        missing = tuple(sorted(axes - varying_axes([array]), key=str))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return [array if array is None else marked(array) for array in arrays]


def mesh_to_map(op: Op, arrays: Sequence[Array]) -> Any:
    """The mesh over which to map the call, or None if there is none or the compiler can cut it."""
    meshes = [jax.typeof(array).sharding.mesh for array in arrays if array is not None]
    mesh = next((m for m in (jax.sharding.get_abstract_mesh(), *meshes) if not m.empty), None)
    if mesh is None or mesh.manual_axes:
        return None
    return mesh if mesh.explicit_axes or (exchanges(op) and mesh.size > 1) else None


def on_whole_arrays(run: Callable[..., Any]) -> Callable[..., Any]:
    """`run` inside a caller's map over only some axes. Along the others every device does all.

    JAX calls back only where all axes are mapped, and can't differentiate such a second map.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes or mesh.are_all_axes_manual:
        return run
    others, whole = set(mesh.axis_names) - set(mesh.manual_axes), PartitionSpec()

    def varying(*arrays: Array) -> list[Array]:
        return vary(run(*arrays), varying_axes(arrays))

    return jax.shard_map(varying, axis_names=others, in_specs=whole, out_specs=whole)


def mapped(
    apply: Apply, op: Op, named: dict[str, Array], results: Sequence[Spec | None], mesh: Any
) -> Sequence[Array]:
    """Run the op on each device's rows. `results` describes those of the whole call."""
    rows = named[op.row_wise[0]].shape if op.row_wise else ()
    given = {name: array for name, array in named.items() if array is not None}
    cut = _cut(op, given, rows, mesh)

    def spec(name: str, array: Any, cut: _rows.Cut = cut) -> Any:
        return _rows.partition_spec(cut, op.cut_with(name, array.shape, rows))

    def on_each_device(pieces: dict[str, Array]) -> list[Array]:
        t = Arrays(**dict.fromkeys(named) | pieces)
        return list(op.on_pieces(t, _Pieces(apply, _rows.used(cut))))

    if mesh.explicit_axes:  # these are part of an array's type, so only we can change them
        typed = {
            at: tuple(n for n in names if n in mesh.explicit_axes) for at, names in cut.items()
        }
        for name, array in given.items():
            given[name] = jax.sharding.reshard(array, NamedSharding(mesh, spec(name, array, typed)))
    return jax.shard_map(
        on_each_device,
        mesh=mesh,
        axis_names=set(mesh.axis_names),
        in_specs=({name: spec(name, array) for name, array in given.items()},),
        out_specs=[s and spec(name, s) for name, s in zip(op.results, results, strict=True)],
    )(given)


def _cut(op: Op, given: dict[str, Array], rows: Sequence[int], mesh: Any) -> _rows.Cut:
    arrays = [(a.shape, op.cut_with(name, a.shape, rows)) for name, a in given.items()]
    cut = dict(_rows.follow(mesh, [jax.typeof(a).sharding.spec for a in given.values()], arrays))
    # An Auto axis has no layout yet: it takes the first rows that it divides.
    labels = sorted({label for _, labels in arrays for label in labels if label is not None})
    for name in mesh.auto_axes:
        for label in labels:
            if _rows.divides(mesh, names := (*cut.get(label, ()), name), label, arrays):
                cut[label] = names
                break
    return cut

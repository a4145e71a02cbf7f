"""What an op may ask of an adapter when a call's rows are shared out among devices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .views import Array

if TYPE_CHECKING:
    from .op import Arrays, Op


class Pieces:
    """One device's view of a sharded call, for `Op.on_pieces`. Every step is differentiable."""

    cuts_rows: bool
    over_classes: Callable[..., Sequence[Array]] | None = None
    """If the `class_wise` inputs are cut: gives each row's cross entropy over all their pieces."""

    def run(self, op: Op, t: Arrays, **changes: Any) -> Sequence[Array]:
        """Run an op on this device's pieces, with some of its inputs or options replaced."""
        arrays = tuple(changes.get(name, getattr(t, name)) for name in op.inputs)
        names = getattr(op, "__match_args__", ())  # torch.compile can't trace dataclasses.fields
        return self.call(type(op), arrays, tuple(changes.get(n, getattr(op, n)) for n in names))

    def call(
        self, op: type[Op], arrays: tuple[Array, ...], options: tuple[Any, ...]
    ) -> Sequence[Array]:
        raise NotImplementedError

    def sum_over_rows(self, part: Array) -> Array:
        """The sum of `part` over the devices that hold other rows."""
        raise NotImplementedError

    def constant(self, array: Array) -> Array:
        """The values in float32, with no gradient."""
        raise NotImplementedError

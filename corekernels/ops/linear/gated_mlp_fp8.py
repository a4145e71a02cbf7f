"""Launches what a gated MLP does between its products in FP8. The matrices have 16 bits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from corekernels.ops.shared import fp8
from corekernels.ops.shared.fp8 import Coded
from corekernels.ops.shared.product import Term, launch_fp8_product
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import View

_kernel = kernels(__file__, "gated_mlp_fp8.cu")


def gate_and_up(
    p: Plan, x: Coded, rights: Sequence[Coded], term: Term | None, **arguments: Any
) -> Coded:
    """h as a left operand. Its width must be a multiple of 16."""
    h = fp8.room(p, (x.shape[0], rights[0].shape[1]), x.dtype, span=fp8.SIDE)
    arguments |= {"codes": h.codes, "scales": h.scales}
    launch_fp8_product(p, _kernel("gate_and_up_fp8"), [x], rights, term, "paired", **arguments)
    return h


def gradients(
    p: Plan, gating: str, given: Sequence[View], wide: Sequence[View], sides: tuple[bool, bool]
) -> tuple[list[Coded], list[Coded]]:
    """From gate, up and dh: the operands dgate and dup, and dgate.T, dup.T and h.

    Args:
        wide: Where to write dgate, dup and h as they are, if anywhere.
        sides: Which of the two lists are wanted.
    """
    gate, up, dh = (view.read_only() for view in given)
    straight = [fp8.room(p, dh.shape, dh.dtype) for _ in range(2 * sides[0])]
    flipped = [fp8.room(p, dh.T.shape, dh.dtype) for _ in range(2 * sides[1])]
    flipped += [fp8.room(p, dh.shape, dh.dtype, right=True)] if flipped else []
    arguments: dict[str, Any] = {"gate": gate, "up": up, "h": dh, "wide": tuple(wide) or None}
    for prefix, targets in (("", straight), ("flipped_", flipped)):
        arguments[prefix + "codes"] = tuple(each.codes for each in targets) or None
        arguments[prefix + "scales"] = tuple(each.scales for each in targets) or None
    arguments |= {"WIDE": bool(wide), "STRAIGHT": sides[0], "FLIPPED": sides[1], "WHOLE": True}
    kernel = _kernel("gated_gradients_to_codes")
    arguments["span"] = fp8.DOUBLE if any(sides) else fp8.SIDE  # with no cast, no cluster
    fp8.launch_tiles(
        p, kernel, dh, 2 + sides[1], occupancy=2, GATE=gating, POWERS=True, **arguments
    )
    return straight, flipped

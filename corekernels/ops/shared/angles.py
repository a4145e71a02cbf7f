"""What the width of a rotary embedding's cos and sin tables means."""

from __future__ import annotations

import inspect
import traceback
import warnings

from corekernels.runtime import checks

_warned: set[tuple[str, int]] = set()
_NOT_CALLERS = ("corekernels.", "torch.", "jax.")


def check_rotary_dim(rotary_dim: int | None, dim: int) -> None:
    checks.number("rotary_dim", rotary_dim, least=0, most=dim)
    if rotary_dim is not None and rotary_dim % 2:
        raise ValueError(f"rotary_dim must be even, got {rotary_dim}")


def warn_if_ambiguous(op: str, dim: int, width: int, *, whole: bool, other: str) -> None:
    """Warn, once for each op and head size, of a table that `other` reads the other way.

    Half a head's width may be one angle for each pair of the whole head, or each angle twice for
    half of the head. `whole` says that `op` takes the former. An odd width can only be that.
    """
    if width != dim // 2 or width % 2 or not width:
        return
    dim, width = int(dim), int(width)  # a tracer's sizes can't be hashed
    if (op, dim) in _warned:
        return
    readings = [f"all {2 * width} channels", f"only the first {width} channels"]
    ours, theirs = readings if whole else readings[::-1]
    warnings.warn(
        f"{op}: cos and sin of width {width} are ambiguous for heads of {dim}: this call rotates "
        f"{ours}, where {other} rotates {theirs}; pass rotary_dim={2 * width} or "
        f"rotary_dim={width} to say how many",
        stacklevel=_callers_level(),
    )
    _warned.add((op, dim))


def _callers_level() -> int:
    """The `stacklevel` of the nearest frame outside the libraries."""
    for level, (frame, _) in enumerate(traceback.walk_stack(inspect.currentframe())):
        if not frame.f_globals.get("__name__", "").startswith(_NOT_CALLERS):
            return level
    return 1

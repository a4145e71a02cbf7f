"""The divisor that a caller may give any loss."""

from __future__ import annotations

import numbers
from typing import Any

from corekernels.ops.shared.host import f32
from corekernels.runtime import checks
from corekernels.runtime.index_errors import OutOfBoundsError
from corekernels.runtime.views import FLOATS, INDICES, Array, Spec

BAD_DIVISOR = "divisor must be positive and finite, or 0 if every row is ignored, got {number:g}"


def split_divisor(divisor: float | Array | None) -> tuple[Array | None, Any]:
    """A divisor is an input if it is an array, and an option if it is a number."""
    return (None, divisor) if isinstance(divisor, (int, float, numbers.Real)) else (divisor, None)


def check_divisor(array: Spec | None, fixed: float | None) -> None:
    checks.single("divisor", array, FLOATS + INDICES)
    checks.number("divisor", fixed, least=0)


def host_divisor(array: Array | None, otherwise: float, any_live: bool) -> float:
    """The divisor's value, checked as in divisor.cuh."""
    number = f32(array, otherwise).item()
    if not (checks.SMALLEST_NORMAL if any_live else 0) <= number <= checks.LARGEST:
        raise OutOfBoundsError(BAD_DIVISOR.format(number=number))
    return number

"""Argument checks. The caller puts the op's name in front of each message."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any, cast

import numpy as np

from .views import FLOATS, Spec

SMALLEST_NORMAL, LARGEST = 2.0**-126, float(np.finfo(np.float32).max)
"""Of float32. A GPU reads anything smaller as 0."""

_USUAL = {
    "float": "type({0}) is float or type({0}) is int",
    "int": "type({0}) is int",
    "bool": "type({0}) is bool",
    "str": "type({0}) is str",
    "tuple[int, ...]": "type({0}) is tuple and {{*map(type, {0})}} <= {{int}}",
}


def _either(choices: Collection[Any]) -> str:
    *rest, last = map(str, choices)
    return f"{', '.join(rest)} or {last}" if rest else last


def array(
    name: str,
    spec: Spec | None,
    *,
    dtypes: Collection[str] = FLOATS,
    shape: Sequence[int] | None = None,
    axes: str | None = None,
    why: str = "",
) -> None:
    """Check an array, if it was given.

    `axes` names its axes, as in "batch, heads, dim"; a leading "..." allows any more in front.
    `why` says where `shape` comes from, as in "to match the last axis of x".
    """
    if spec is None:
        return
    if spec.dtype not in dtypes:
        raise TypeError(f"{name} must be {_either(dtypes)}, got {spec.dtype}")
    if axes is not None:
        count = axes.count(",") + 1
        if not (spec.ndim >= count - 1 if axes.startswith("...") else spec.ndim == count):
            raise ValueError(f"{name} must have shape ({axes}), got {spec.shape}")
    if shape is not None and spec.shape != tuple(shape):
        needed = f"{tuple(shape)} {why}".rstrip()
        raise ValueError(f"{name} must have shape {needed}, got {spec.shape}")


def per_column(name: str, spec: Spec | None, x: Spec, of: str = "x") -> None:
    """Check a parameter that has one value for each column of `x`."""
    array(name, spec, shape=x.shape[-1:], why=f"to match the last axis of {of}")


def single(name: str, spec: Spec | None, dtypes: Collection[str] = FLOATS) -> None:
    """Check an array that holds one value."""
    array(name, spec, dtypes=dtypes)
    if spec is not None and math.prod(spec.shape) != 1:
        raise ValueError(f"{name} must have one element, got shape {spec.shape}")


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {_either([repr(c) for c in choices])}, got {value!r}")


def number(
    name: str,
    value: float | None,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
) -> None:
    """Check that a number, if it was given, lies in a range."""
    if value is None:
        return
    if least is not None and not value >= least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    if above is not None and not value > above:
        raise ValueError(f"{name} must be above {above}, got {value}")
    if most is not None and not value <= most:
        raise ValueError(f"{name} must be at most {most}, got {value}")


def is_usual(value: str, annotation: str) -> str:
    """The source of a test that the expression `value` has an option's usual type."""
    kind = annotation.removesuffix(" | None")
    return f"({f'{value} is None or ' * (kind != annotation)}{_USUAL[kind].format(value)})"


def option(name: str, value: Any, annotation: str) -> Any:
    """Return `value` as the plain Python type that `annotation` names."""
    kind = annotation.removesuffix(" | None")
    if value is None and kind != annotation:
        return None
    if isinstance(value, np.generic):
        value = value.item()
    if kind == "float" and isinstance(value, numbers.Real):
        if not -LARGEST <= cast(float, value) <= LARGEST:
            raise ValueError(f"{name} must be finite in float32, got {value}")
        return float(value) + 0.0  # a cache can't tell -0.0 from 0.0
    if kind == "int" and isinstance(value, numbers.Integral):
        if not -(2**63) <= int(value) < 2**63:
            raise ValueError(f"{name} must fit in a signed 64-bit integer, got {value}")
        return int(value)
    if kind == "bool" and isinstance(value, numbers.Integral):
        if value not in (0, 1):
            raise TypeError(f"{name} must be True or False, got {value}")
        return bool(value)
    if kind == "str" and isinstance(value, str):
        return value
    if kind == "tuple[int, ...]" and isinstance(value, (tuple, list)):
        return tuple(option(f"each of {name}", item, "int") for item in value)
    raise TypeError(f"{name} must be of type {annotation}, got {type(value).__name__}")

"""Liger's `Liger*Function` classes, which users call through `apply`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def function_class(name: str, apply: Callable[..., Any]) -> Any:
    """A class whose `apply` is a function that already has autograd, and so also compiles."""
    members = {"apply": staticmethod(apply), "__doc__": apply.__doc__, "__module__": __package__}
    return type(name, (), members)

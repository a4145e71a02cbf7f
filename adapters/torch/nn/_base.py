"""What the modules share."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch


class OpModule(torch.nn.Module):
    """A module that hands fixed keyword options to an op's function."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        super().__init__()
        inspect.signature(function).bind_partial(**options)
        self.options = options

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())


def filled(value: float, size: int, device: Any, dtype: Any) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.full((size,), float(value), device=device, dtype=dtype))

"""Arrays without memory. A call on them checks, plans and compiles, and launches nothing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .backend import CALLERS, Allocator, Backend
from .gradients import RUNNERS
from .op import Stage
from .plan import Device
from .programs import described, prepare
from .views import Array, Spec, View


@dataclass(frozen=True, eq=False)
class Phantom:
    """Stands for an array on `device` that starts on 16 bytes."""

    device: Device
    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] | None = None

    def view(self) -> View:
        return View(self.shape, self.dtype, self.strides or Spec(self.shape, self.dtype).strides)


def phantoms(device: Device, arrays: Iterable[Spec | View | None]) -> list[Array]:
    """One with the layout of each array that is present."""
    return [x and Phantom(device, x.shape, x.dtype, x.strides) for x in arrays]


class _Planning(Backend):
    def __init__(self, device: Device) -> None:
        self._device = device

    def device(self, index: int) -> Device:
        return self._device

    def allocator(self, dtype: str, order: tuple[int, ...] | None, index: int) -> Allocator:
        return lambda shape, strides: None


def _run(stage: Stage, arrays: Sequence[Array], options: Any, wants: Any = ()) -> list[Array]:
    device = next(a.device for a in arrays if a is not None)
    views = [a and replace(a.view(), slot=slot) for slot, a in enumerate(arrays)]
    with stage.named_errors():
        op = stage.op.with_options(options)
        prepare(_Planning(device), stage, op, views, 0, wants)
    return phantoms(device, described(stage, op, views, wants, device)[0][len(stage.inputs) :])


RUNNERS[Phantom] = _run
CALLERS[Phantom] = lambda op, arrays, options: _run(op.forward_stage, arrays, options)

"""Plain tensors outside any tracing: straight to the kernels, past torch's dispatcher."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from corekernels.runtime.execute import execute
from corekernels.runtime.op import Stage
from corekernels.runtime.views import Array

from ._backend import BACKEND
from ._internals import count_write, dispatch_modes, function_modes, tracing, transforms_active

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def may_bypass(arrays: Sequence[Array]) -> bool:
    """Whether nothing is watching torch's operators, and these tensors are just their memory."""
    if dispatch_modes() or function_modes() or transforms_active() or tracing():
        return False
    for t in arrays:  # noqa: SIM110 (a generator costs more on this path)
        if t is not None and (type(t) not in _PLAIN or t.is_neg()):
            return False
    return True


def run(
    stage: Stage, arrays: Sequence[Array], options: Any, wants: Any = (), known: Any = None
) -> Sequence[Array]:
    """Execute a stage, or call `known` in its place, and tell autograd what it changed."""
    try:
        outputs = known() if known else execute(BACKEND, stage, arrays, options, wants)
        if stage.mutates or len(arrays) > len(stage.inputs):
            _mark_written(stage, arrays)
    except (TypeError, ValueError):  # refused, so nothing was written
        raise
    except BaseException:
        for name, t in zip(stage.inputs + stage.outputs, arrays):
            if t is not None and (t.layout != torch.strided or t.is_nested):
                raise TypeError(f"{stage.name}: {name} must be a dense tensor") from None
        _mark_written(stage, arrays)  # the call may have got that far
        raise
    return outputs


def _mark_written(stage: Stage, arrays: Sequence[Array]) -> None:
    count_write([t for slot in written(stage, len(arrays)) if (t := arrays[slot]) is not None])


@functools.lru_cache(maxsize=1024)
def written(stage: Stage, count: int) -> list[int]:
    """Which of a call's `count` arrays it changes."""
    return [*map(stage.inputs.index, stage.mutates), *range(len(stage.inputs), count)]

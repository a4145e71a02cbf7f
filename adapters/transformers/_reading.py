"""A call with labels tells the stack which of its last hidden states it reads.

That goes round the arguments, since a multimodal model lies between the two.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from corekernels.adapters.torch._internals import children_of

from ._binding import CalledOverlay, Overlay, bare, fusion_of
from ._probes import numbers, passes


class Reading(NamedTuple):
    stack: Any = None
    """The only one that may drop any padding."""
    needed: Tensor | None = None
    """The positions that have a live label."""


READING: ContextVar[Reading | None] = ContextVar("reading", default=None)
_HANDS_ON: dict[tuple[Any, str], bool] = {}


class Hidden(SimpleNamespace):
    """The output of a base model: the last hidden state, and None for all else."""

    def keys(self) -> list[str]:
        return ["last_hidden_state"]

    def __getitem__(self, index: int | str) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> None:
        return None


def _check_hands_on(base: Any, name: str) -> None:
    hidden = Hidden(last_hidden_state=numbers(1, 3, 8))
    stack = CalledOverlay(children_of(base)[name], lambda *args, **kwargs: hidden)
    forward = inspect.unwrap(type(base).forward)
    output = forward(Overlay(base, {name: stack}), inputs_embeds=numbers(1, 3, 8))
    assert output.last_hidden_state is hidden.last_hidden_state


def _stack_in(base: Any) -> Any:
    """The fused stack whose last hidden state `base` returns, if nothing else sees that."""
    if fusion_of(base, "masks"):
        return base
    if not (isinstance(base, PreTrainedModel) and bare(base)):  # a wrapper may call it again later
        return None
    for name, child in children_of(base).items():
        if fusion_of(child, "masks"):
            if (key := (type(base).forward, name)) not in _HANDS_ON:
                _HANDS_ON[key] = passes(_check_hands_on, base, name)
            return child if _HANDS_ON[key] else None
    return None


def _reading(base: Any, labels: Any, kwargs: dict[str, Any], unseen: bool) -> Reading:
    mask, shifted = kwargs.get("attention_mask"), kwargs.get("shift_labels")
    given, ignored = labels if shifted is None else shifted, kwargs.get("ignore_index", -100)
    if not (isinstance(mask, Tensor) and mask.shape == getattr(given, "shape", None)):
        return Reading()
    if isinstance(kwargs.get("logits_to_keep"), Tensor):  # it may pair labels with other positions
        return Reading()
    stack = _stack_in(base)
    if stack is None or not (unseen or stack._corekernels.detail.unpad):
        return Reading()
    live = given != ignored
    return Reading(stack, F.pad(live[:, 1:], (0, 1)) if shifted is None else live)


@contextlib.contextmanager
def holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def reading(
    base: Any, labels: Any, kwargs: dict[str, Any], *, unseen: bool
) -> contextlib.AbstractContextManager[None]:
    """For a model's call of `base`. Without `base`, what is read is unknown and all is kept.

    Args:
        unseen: Whether the caller gets nothing that was made from the other positions.
    """
    if torch.compiler.is_compiling():
        return contextlib.nullcontext()
    return holding(READING, _reading(base, labels, kwargs, unseen))

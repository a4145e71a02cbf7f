"""A padded batch as one packed row of the tokens that matter."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn

from corekernels.adapters.torch._internals import children_of, global_hooks, hooks

from ._attention import CAPTURING, FSDP, Visibility
from ._binding import inserted_by, wrapped
from ._blocks import is_one_block
from ._delta_net import OFFSETS
from ._methods import STATE
from ._snapshot import CONTAINERS
from ._watch import original, package_of, unmet

Flags = npt.NDArray[np.bool_]

_TOKEN_WISE = (nn.Linear, nn.Identity, nn.Dropout, nn.SiLU, nn.GELU)
_TOKEN_WISE_HOMES = ("transformers.activations", "peft.tuners.lora.", "bitsandbytes.nn.modules")


def _token_wise(kind: Any) -> bool:
    if kind in CONTAINERS:
        return True
    if kind in _TOKEN_WISE:
        return original(kind.forward)
    home = kind.__module__
    return home.startswith(_TOKEN_WISE_HOMES) and home.startswith(package_of(kind.forward))


def is_recurrent(layer: Any) -> bool:
    """Whether a layer is fused, and mixes tokens by a fused delta rule."""
    own = layer.__dict__.get(STATE)
    mixer = own and children_of(layer)[own.detail.mixing.main].__dict__.get(STATE)
    return bool(mixer) and mixer.part == "linear attention"


def obstacle(stack: Any) -> str | None:
    """What would notice that the tokens have another shape. The embedding still gets them all."""
    own = stack._corekernels
    if "padding" in own.skip or not own.detail.token_wise:
        return (
            "it is in skip" if "padding" in own.skip else "the stack does more than call its layers"
        )
    if setting := unmet(stack, own.detail.resting_on):
        return f"{setting} has changed since the patch"
    if global_hooks():
        return "there is a hook on all modules"
    if not all(
        own.detail.passes_others and OFFSETS in layer._corekernels.detail.arguments({OFFSETS: 0})
        for layer in filter(is_recurrent, stack.layers)
    ):
        return "a delta-rule layer can't be told where the rows start"
    waiting = [module for name, module in children_of(stack).items() if name != "embed_tokens"]
    kinds, convolutions = set(), set()
    while waiting:
        module = waiting.pop()
        if not is_one_block(module):
            waiting += filter(lambda child: child is not None, children_of(module).values())
        if wrapped(module) or not inserted_by(hooks(module), (FSDP, CAPTURING)):
            return f"a {type(module).__name__} has a hook, or a forward of its own"
        fusion = module.__dict__.get(STATE)
        if fusion and getattr(fusion.detail, "token_wise", True) and not fusion.obstacle(module):
            if fusion.part == "linear attention":  # which only reads its weights
                convolutions.add(module.conv1d)
        elif type(module) is not nn.Conv1d or module not in convolutions:
            kinds.add(type(module))
        if type(module) is nn.Dropout and module.training and module.p:
            return "dropout would draw other numbers"
    unknown = (kind.__name__ for kind in kinds if not _token_wise(kind))
    return next(
        (f"a {name} may mix tokens, or depend on their shape" for name in sorted(unknown)), None
    )


class Packing(NamedTuple):
    places: Tensor
    """Of the kept tokens, in the flattened batch."""
    seen: Visibility
    shape: tuple[int, int]

    def drop(self, x: Tensor) -> Tensor:
        """(batch, width, ...) as (1, kept, ...)."""
        return x.expand(*self.shape, *x.shape[2:]).flatten(0, 1).index_select(0, self.places)[None]

    def restore(self, x: Tensor) -> Tensor:
        """The reverse, with zeros for the dropped tokens."""
        whole = x.new_zeros(self.shape[0] * self.shape[1], *x.shape[2:])
        return whole.index_copy_(0, self.places, x.squeeze(0)).unflatten(0, self.shape)

    def storing_in(self, cache: Any) -> Visibility:
        def store(k: Tensor, v: Tensor, layer: int) -> None:
            cache.update(*(self.restore(x).transpose(1, 2) for x in (k, v)), layer)

        return self.seen._replace(store=store)

    def restored(self, output: Any, cache: Any) -> Any:
        items = dict(output, last_hidden_state=self.restore(output.last_hidden_state))
        if "hidden_states" in items:
            states = items["hidden_states"]
            items["hidden_states"] = tuple(x if x is None else self.restore(x) for x in states)
        if cache is not None:
            fields = {field.name for field in dataclasses.fields(output)}
            items["cache" if "cache" in fields else "past_key_values"] = cache
        return type(output)(**items)


def only_trails(real: Flags, needed: Flags) -> bool:
    """Whether all padding comes after the tokens that matter, where no recurrence can notice it."""
    return not ((needed & ~real).any() or (real[:, 1:] > real[:, :-1]).any())


def pack(real: Flags, needed: Flags, furthest: int, window: int | None, device: Any) -> Packing:
    """Keep the real tokens, and the padded ones whose results are `needed`.

    A padded token is a query but no key. Those that see no key go last, as a sequence of queries
    without keys and one of keys without queries. Any others stay in their rows, under a mask.

    Args:
        furthest: The place of the largest position. It is kept, since some RoPEs scale by it.
        window: It counts padding too, so the holes of a row that is wider are kept.
    """
    started = np.logical_or.accumulate(real, 1)
    kept = real | needed & started
    if window is not None and window < real.shape[1]:
        kept = started & np.logical_or.accumulate(kept[:, ::-1], 1)[:, ::-1]
    blind = needed & ~started
    blind.flat[furthest] = not kept.flat[furthest]
    ends = np.concatenate([[0], kept.sum(1).cumsum()])
    places = np.concatenate([np.flatnonzero(kept), np.flatnonzero(blind)])
    parts: Any = [places, [*ends, len(places), len(places)], [*ends, ends[-1], len(places)]]
    # Each part starts on 16 bytes, so that all packings need the same kernels.
    joined = np.concatenate([np.resize(part, len(part) + len(part) % 2) for part in parts])
    sent = torch.from_numpy(joined).to(device).split([len(p) + len(p) % 2 for p in parts])
    on_device, offsets, key_offsets = (x[: len(part)] for x, part in zip(sent, parts, strict=True))
    mask = torch.from_numpy(real.flat[places]).to(device)[None] if (kept & ~real).any() else None
    seen = Visibility(mask=mask, offsets=offsets, key_offsets=key_offsets)
    return Packing(on_device, seen, (real.shape[0], real.shape[1]))


def packed(positions: Tensor, batch: int, device: Any) -> Visibility:
    """Where a position is not the last one plus 1, a document starts. It waits for nothing."""
    rows = positions.to(device).expand(batch, -1)
    begun = (rows.diff(prepend=rows[:, :1]) != 1).flatten().cumsum(0)
    offsets = torch.searchsorted(begun, torch.arange(len(begun) + 1, device=device), right=True)
    return Visibility(offsets=offsets, documents=functools.cache(begun[-1].__int__))

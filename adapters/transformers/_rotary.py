"""RoPE. Most families pass tables with two equal halves, of which the op reads one.

Comparing them would wait for the GPU. So a rotary embedding whose probe gave equal halves marks the
tables that it makes. Any other table, or one that has been written to since, goes to the stock
function.
"""

from __future__ import annotations

import contextlib
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import corekernels as ck
from corekernels.adapters.torch._internals import writes_to

from ._binding import Fusion, bare, supported
from ._probes import Probe, first_form, numbers, passes, require_same
from ._watch import Forward, Unrecognised


def mark(table: Tensor) -> Tensor:
    """Vouch for a table's equal halves."""
    version = 0
    if not torch.compiler.is_compiling():
        if table.is_inference():  # it would not count writes
            with torch.inference_mode(False):
                table = table.clone()
        version = writes_to(table)
    table._equal_halves_at = version  # type: ignore[attr-defined]
    return table


def marked(table: Tensor) -> bool:
    version = getattr(table, "_equal_halves_at", None)
    return version is not None and (torch.compiler.is_compiling() or version == writes_to(table))


def _tables_forward(fusion: Fusion, self: Any, *args: Any, **kwargs: Any) -> Any:
    cos, sin = fusion.stock(self, *args, **kwargs)
    return (mark(cos), mark(sin)) if fusion.detail and bare(self) else (cos, sin)


def recognise_tables(probe: Probe) -> Fusion:
    """It may take several axes of positions, and the type of a layer."""
    typed = "layer_type" in inspect.signature(probe.bare).parameters
    kinds = [{"layer_type": k} for k in set(probe.module.config.layer_types)] if typed else [{}]
    found: list[Any] = []
    for positions in (torch.arange(9).view(3, 1, 3), torch.arange(3)[None]):
        for kind in kinds:
            with contextlib.suppress(Exception):
                found.append(probe.bare(probe.spy(), numbers(1, 3, 8), positions, **kind))
    if not found or not all(type(pair) is tuple and len(pair) == 2 for pair in found):
        raise Unrecognised(f"{probe.kind.__name__} makes no tables that we know")
    doubled = all(torch.equal(*table.chunk(2, -1)) for pair in found for table in pair)
    return probe.fusion("tables", _tables_forward, doubled)


class Rope(NamedTuple):
    """One of a family's functions that rotate q and k, and our stand-in for it."""

    stock: Forward
    doubled: bool = True
    """Whether its tables have each angle twice."""
    pairs: str = "halves"
    """Or "neighbours", or "unzipped": neighbours, which it returns as halves."""
    partial: bool = False
    """Whether, with narrower tables, it rotates the start of each head."""

    def width(self, cos: Any, sin: Any, head_dim: int) -> int | None:
        """That of the rotated part of a head, if an op may stand in with these tables."""
        if isinstance(self.stock, nn.Module) and not bare(self.stock):  # as with `kernels`
            return None
        if not (supported(cos, sin) and cos.ndim == 3 and cos.shape == sin.shape):
            return None
        if (
            cos.requires_grad
            or sin.requires_grad
            or (self.doubled and not (marked(cos) and marked(sin)))
        ):
            return None
        width = int(cos.shape[-1]) * (2 - self.doubled)
        return width if width == head_dim or (self.partial and width < head_dim) else None

    def function(self) -> Forward:
        def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
            usual = not args and not kwargs and supported(q, k) and q.dtype == k.dtype
            width = self.width(cos, sin, q.shape[-1]) if usual else None
            if width is None or cos.shape[1] != q.shape[2]:  # stock would broadcast
                return self.stock(q, k, cos, sin, *args, **kwargs)
            if self.pairs == "unzipped":
                q, k = (x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2) for x in (q, k))
            if self.pairs == "neighbours":
                cos, sin = cos[..., : width // 2], sin[..., : width // 2]
            return ck.rope(q, k, cos, sin, rotary_dim=width, interleaved=self.pairs == "neighbours")

        return rope

    def tables(self, width: int) -> tuple[Tensor, Tensor]:
        """For a probe of three tokens."""
        angles = numbers(1, 3, width // 2).repeat(1, 1, 1 + self.doubled)
        return mark(angles.cos()), mark(angles.sin())


def rope_for(stock: Forward) -> Rope:
    def same(form: Rope, width: int = 8) -> None:
        for size in (1.0, 1e4):  # the latter meets any clamp
            given = (size * numbers(1, 2, 3, 8), size * numbers(1, 1, 3, 8), *form.tables(width))
            ours, theirs = ([y / size for y in f(*given)] for f in (form.function(), stock))
            require_same(ours, theirs)

    layouts = ("halves", "neighbours", "unzipped")
    form = first_form(
        [Rope(stock, twice, pairs) for twice in (True, False) for pairs in layouts], same
    )
    return form._replace(partial=passes(same, form._replace(partial=True), 4))

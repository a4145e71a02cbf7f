"""The forward of a decoder layer.

It looks at the submodules at every call, since adapters, hooks and sharding may come after the
patch. It runs as much as it can as one block, and calls whatever is no longer plain as a module.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import corekernels as ck

from . import _mlp
from ._binding import CHECKPOINTS_IN_FORWARD, Fusion, fusion_of, supported
from ._blocks import blocks_of
from ._heads import takes_overlay
from ._norms import plain_norm
from ._probes import Probe
from ._recompute import normalise_and_project, worthwhile
from ._watch import unmet
from ._wiring import Half, Wiring, wiring_of


def _joins(x: Tensor, branch: Tensor) -> bool:
    """Whether the norm's kernel can add these."""
    return (
        supported(branch) and branch.shape == x.shape and x.dtype in (branch.dtype, torch.float32)
    )


def _enter(
    layer: Any, half: Half, x: Tensor, branch: Tensor | None, linears: Sequence[Any]
) -> tuple[Tensor, Tensor, Sequence[Tensor]]:
    """x + branch, its norm, and if backward can recompute that, each linear layer's result."""
    module: Any = half.before and getattr(layer, half.before)
    norm = plain_norm(module, x.shape[-1:]) if supported(x) else None
    if branch is not None and not (norm and norm.keeps(x.dtype) and _joins(x, branch)):
        x, branch = x + branch, None
    if norm is None:
        return x, x if module is None else module(x), ()
    if norm.keeps(x.dtype) and worthwhile(linears):
        x, y, *projected = normalise_and_project(x, branch, norm.weight, norm.options, linears)
        return x, y, projected
    if branch is None:
        return x, norm(x), ()
    y, x = ck.fused_add_rms_norm(x, branch, norm.weight, **norm.options)
    return x, y, ()


def _leave(layer: Any, half: Half, y: Any) -> Tensor:
    y = y[0] if isinstance(y, tuple) else y
    y = getattr(layer, half.after)(y) if half.after else y
    return y * getattr(layer, half.scale) if half.scale else y


def _recomputes(fusion: Fusion) -> bool:
    return fusion.recomputes and torch.is_grad_enabled() and not torch.compiler.is_compiling()


def attention_inputs(attention: Any) -> list[Any]:
    """The projections of an attention's input, if we may run them and pass it their results."""
    fusion = fusion_of(attention, "RoPE", called=True)
    if (
        not fusion
        or unmet(attention, fusion.detail.settings)
        or not takes_overlay(attention, fusion.detail)
    ):
        return []
    return [getattr(attention, name) for name in fusion.detail.inputs]


def mlp_inputs(mlp: Any) -> list[Any]:
    fusion = _mlp.plain_mlp(mlp)
    return [getattr(mlp, name) for name in fusion.detail.inputs] if fusion else []


def _layer(fusion: Fusion, self: Any, x: Tensor, **kwargs: Any) -> Tensor:
    wiring: Wiring = fusion.detail
    blocks, arguments, branch = blocks_of(fusion, self, x), wiring.arguments(kwargs), None
    if blocks and (attended := blocks.attend(x, arguments)) is not None:
        if blocks.feeding:
            return attended[0]
        x, *entered = attended
        if entered:
            return x + _leave(self, wiring.feeding, getattr(self, wiring.feeding.main)(*entered))
    else:
        mixer = getattr(self, wiring.mixing.main)
        if blocks and (heads := blocks.heads(x, arguments)):
            arguments["_heads"], y = heads, x  # only its shape is read
        else:
            linears = attention_inputs(mixer) if _recomputes(fusion) else []
            x, y, projected = _enter(self, wiring.mixing, x, None, linears)
            if projected:
                arguments["_projected"] = (y, *projected)
        y = (
            mixer(**{wiring.input_name: y}, **arguments)
            if wiring.input_name
            else mixer(y, **arguments)
        )
        branch = _leave(self, wiring.mixing, y)
        if blocks and blocks.feeding and _joins(x, branch):
            return blocks.feed(x, branch)
    mlp = getattr(self, wiring.feeding.main)
    linears = mlp_inputs(mlp) if _recomputes(fusion) else []
    x, y, projected = _enter(self, wiring.feeding, x, branch, linears)
    y = _mlp.finish(mlp._corekernels, mlp, projected) if projected else mlp(y)
    return x + _leave(self, wiring.feeding, y)


def _forward(fusion: Fusion, self: Any, *args: Any, **kwargs: Any) -> Tensor:
    renamed = "past_key_values" in kwargs and "past_key_values" not in fusion.detail.defaults
    # The order of the other arguments depends on the family.
    if len(args) != 1 or renamed or getattr(self, "_can_checkpoint_with_cache", False):
        return type(self).forward(self, *args, **kwargs)
    checkpointed = getattr(self, "gradient_checkpointing", False) and self.training
    if not (CHECKPOINTS_IN_FORWARD and checkpointed and torch.is_grad_enabled()):
        return _layer(fusion, self, *args, **kwargs)
    # The second pass would write to a cache again.
    no_cache = {"use_cache": False, "cache": None, "past_key_values": None}
    kwargs = {name: no_cache.get(name, value) for name, value in kwargs.items()}
    return self._gradient_checkpointing_func(
        functools.partial(_layer, fusion, self, **kwargs), *args
    )


def recognise(probe: Probe) -> Fusion:
    wiring = wiring_of(probe)
    followed = [half.scale for half in wiring[:2] if half.scale]
    return probe.fusion("residual adds", _forward, wiring, settings=probe.settings(*followed))

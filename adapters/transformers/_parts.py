"""For each part of a model, the fusion of a class, once a probe has shown that it is right."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn
from transformers import masking_utils

from . import _layers, _loss, _probes, _rotary, _stack
from ._activation import Gate
from ._binding import Fusion
from ._families import Family
from ._watch import (
    Forward,
    Unrecognised,
    Watch,
    changed,
    globals_of,
    home_of,
    methods_of,
    names_in,
    originals,
    with_globals,
)


class Attention(NamedTuple):
    forward: Forward
    """The class's, around our RoPE."""
    eager: Any
    turns_whole_heads: Callable[..., bool]
    normed: bool
    """Whether it has a norm for the heads of q and of k."""
    rotated: Forward | None
    """The class's without RoPE, if a probe has shown that it can be given finished heads."""
    attends: bool = True
    """Whether a probe has shown that it can be given our attention."""


def _fusion(
    part: str, module: Any, kind: Any, family: Family, ours: Forward, watch: Watch, detail: Any
) -> Fusion:
    methods = methods_of(kind)
    watch += originals(type(module), *methods)
    if name := changed(watch):
        raise Unrecognised(f"something else has replaced {name}")
    return Fusion(part, family, kind.forward, ours, watch, methods, detail)


def norm(module: nn.Module, kind: Any, family: Family) -> Fusion:
    fusion = _fusion("norms", module, kind, family, _layers.norm_forward, (), None)
    _probes.norm(kind, fusion)
    return fusion


def tables(module: nn.Module, kind: Any, family: Family) -> Fusion:
    return _fusion("tables", module, kind, family, _rotary.tables_forward, (), None)


def attention(module: nn.Module, kind: Any, family: Family) -> Fusion:
    home = home_of(kind.forward)
    stock = getattr(home, _rotary.ROPE, None)
    if stock is None:
        raise Unrecognised(f"this version of the family has no {_rotary.ROPE}")
    watch = originals(home, _rotary.ROPE, "rotate_half")
    watch += tuple(item for item in globals_of(kind.forward) if item[1] != _rotary.ROPE)
    forward = with_globals(kind.forward, {_rotary.ROPE: _rotary.fused_rope(stock)})
    detail = Attention(
        forward,
        getattr(home, "eager_attention_forward", None),
        functools.partial(_rotary.turns_whole_heads, stock),
        set(_layers.HEAD_NORMS) <= set(names_in(kind.forward)),
        with_globals(kind.forward, {_rotary.ROPE: lambda q, k, cos, sin: (q, k)}),
    )
    fusion = _fusion("RoPE", module, kind, family, _layers.attention_forward, watch, detail)
    _probes.rope(stock)
    try:
        _probes.heads(module, fusion)
    except Unrecognised:
        detail = detail._replace(rotated=None)
    try:
        _probes.attention(module, fusion)
    except Unrecognised:
        detail = detail._replace(attends=False)
    return replace(fusion, detail=detail)


def mlp(module: nn.Module, kind: Any, family: Family, gate: Gate) -> Fusion:
    fusion = _fusion("MLP", module, kind, family, _layers.mlp_forward, (), gate)
    _probes.mlp(kind, fusion, getattr(module, family.activation))
    return fusion


def layer(module: nn.Module, kind: Any, family: Family) -> Fusion:
    parameters = inspect.signature(kind.forward).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    fusion = _fusion("residual adds", module, kind, family, _layers.layer_forward, (), defaults)
    _probes.layer(kind, fusion)
    return fusion


def mask_makers(kind: Any) -> list[str]:
    """The names of the functions with which a class's forward makes its causal masks."""
    return [name for name in _stack.MASKS if name in names_in(kind.forward)]


def stack(
    module: nn.Module, kind: Any, family: Family, unpad: bool | None, note: Callable[..., None]
) -> Fusion:
    home, names = home_of(kind.forward), mask_makers(kind)
    if not names:
        raise Unrecognised("its forward makes no causal mask")
    watch = originals(home, *names) + globals_of(kind.forward)
    if hasattr(masking_utils, search := "find_packed_sequence_indices"):
        watch += originals(masking_utils, search)
    makers = {name: getattr(home, name) for name in names}
    numbered = {name: _stack.unpacked(make) for name, make in makers.items()}
    ours = {name: _stack.our_maker(make, "sliding" in name) for name, make in makers.items()}
    declared = list(inspect.signature(kind.forward).parameters.values())[1:]
    parameters = tuple(p.name for p in declared if p.kind is p.POSITIONAL_OR_KEYWORD)
    forwards = (with_globals(kind.forward, replaced) for replaced in (numbered, ours))
    settings = _stack.Settings(next(forwards), next(forwards), parameters, unpad, note)
    return _fusion("masks", module, kind, family, _stack.stack_forward, watch, settings)


def model(module: nn.Module, kind: Any, family: Family, logits: str) -> Fusion:
    names = list(inspect.signature(kind.forward).parameters)
    if "labels" not in names:
        raise Unrecognised("its forward takes no labels")
    detail = _loss.Settings(logits, labels_at=names.index("labels") - 1)
    fusion = _fusion("loss", module, kind, family, _loss.model_forward, (), detail)
    _probes.model(kind, fusion, module.config)
    return fusion

"""The forwards of a decoder layer and its parts, shared by all families.

Each looks at its submodules at every call, since adapters, hooks and sharding may come after the
patch. Whatever is no longer plain is called as a module.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

import corekernels as ck

from ._binding import Forward, Overlay, bare, fusion_of, supported, with_globals
from ._families import Family
from ._recompute import gate_and_project, normalise_and_project, worthwhile

ROPE = "apply_rotary_pos_emb"
_MASKS = ("create_causal_mask", "create_sliding_window_causal_mask")

# Newer transformers checkpoint inside the class's forward, which ours replaces.
_CHECKPOINTS_IN_FORWARD = "__call__" not in vars(GradientCheckpointingLayer)


def _norm_options(norm: Any) -> dict[str, Any]:
    family = norm._corekernels.family
    eps, offset = getattr(norm, family.eps), family.offset
    return {"eps": eps, "offset": offset, "round_before_weight": not offset}


def _keeps_dtype(x: Tensor, weight: Tensor, options: dict[str, Any]) -> bool:
    """Llama's norm returns the wider of the two dtypes, and Gemma's that of x."""
    return bool(options["offset"]) or x.dtype in (weight.dtype, torch.float32)


def _normalise(x: Tensor, weight: Tensor, options: dict[str, Any]) -> Tensor:
    if _keeps_dtype(x, weight, options):
        return ck.rms_norm(x, weight, **options)
    return weight * ck.rms_norm(x, **options)


def norm_forward(self: Any, hidden_states: Tensor) -> Tensor:
    # Sequence parallel passes DTensors, which the op takes too.
    if not supported(*(getattr(t, "_local_tensor", t) for t in (hidden_states, self.weight))):
        return type(self).forward(self, hidden_states)
    return _normalise(hidden_states, self.weight, _norm_options(self))


def _enter(
    norm: Any, x: Tensor, branch: Tensor | None, block: Any, names: Sequence[str]
) -> tuple[Tensor, Tensor, Sequence[Tensor]]:
    """x + branch, its norm, and if backward can recompute that, the block's projections of it."""
    if fusion_of(norm) is None or not supported(x, norm.weight):
        x = x if branch is None else x + branch
        return x, norm(x), ()
    if branch is not None and not (supported(branch) and x.dtype in (branch.dtype, torch.float32)):
        return _enter(norm, x + branch, None, block, names)
    weight, options = norm.weight, _norm_options(norm)
    if _keeps_dtype(x, weight, options):
        if fusion_of(block) and worthwhile(linears := [getattr(block, name) for name in names]):
            x, y, *projected = normalise_and_project(x, branch, weight, options, linears)
            return x, y, projected
        if branch is not None:
            y, x = ck.fused_add_rms_norm(x, branch, weight, **options)
            return x, y, ()
    x = x if branch is None else x + branch
    return x, _normalise(x, weight, options), ()


def mlp_forward(self: Any, x: Tensor, projected: Sequence[Tensor] = ()) -> Tensor:
    family, gated = self._corekernels.family, self._corekernels.gated
    found = projected or [getattr(self, name)(x) for name in family.mlp_inputs]
    gate, up = found if len(found) == 2 else found[0].chunk(2, dim=-1)
    activation = getattr(self, family.activation)
    if not (supported(gate, up) and gate.dtype == up.dtype and bare(activation)):
        return self.down_proj(activation(gate) * up)
    if worthwhile([self.down_proj]):
        return gate_and_project(gated, gate, up, self.down_proj)
    return self.down_proj(gated(gate, up))


def fused_rope(stock: Forward) -> Forward:
    def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
        usual = not args and not kwargs and cos.ndim == 3
        if not (usual and supported(q, k, cos, sin)) or cos.requires_grad or sin.requires_grad:
            return stock(q, k, cos, sin, *args, **kwargs)
        width = None if cos.shape[-1] == q.shape[-1] else int(cos.shape[-1])
        return ck.rope(q, k, cos, sin, rotary_dim=width)

    return rope


@functools.cache
def attention_forward(stock: Forward, stock_rope: Forward) -> Forward:
    """The class's own forward around our RoPE, so that masks and caches stay its business."""
    attend = with_globals(stock, {ROPE: fused_rope(stock_rope)})

    def forward(self: Any, *args: Any, _projected: Sequence[Tensor] = (), **kwargs: Any) -> Any:
        if not _projected:
            return attend(self, *args, **kwargs)
        x, names = kwargs["hidden_states"], self._corekernels.family.attention_inputs
        known = {n: _answer(x, y, getattr(self, n)) for n, y in zip(names, _projected, strict=True)}
        return attend(Overlay(self, known), *args, **kwargs)

    return forward


def _answer(x: Tensor, y: Tensor, linear: nn.Module) -> Forward:
    """A linear layer whose result for x is known."""
    return lambda given: y if given is x else linear(given)


def _branch(layer: Any, family: Family, x: Tensor, after: str | None) -> Tensor:
    x = getattr(layer, after)(x) if after else x
    return x * getattr(layer, family.branch_scale) if family.branch_scale else x


def _layer(self: Any, hidden_states: Tensor, **kwargs: Any) -> Tensor:
    family = self._corekernels.family
    residual, x, projected = _enter(
        self.input_layernorm, hidden_states, None, self.self_attn, family.attention_inputs
    )
    if projected:
        kwargs["_projected"] = projected
    kwargs.setdefault("attention_mask", None)
    x = _branch(self, family, self.self_attn(hidden_states=x, **kwargs)[0], family.after_attention)
    norm = getattr(self, family.mlp_norm)
    residual, x, projected = _enter(norm, residual, x, self.mlp, family.mlp_inputs)
    x = mlp_forward(self.mlp, x, projected) if projected else self.mlp(x)
    return residual + _branch(self, family, x, family.after_mlp)


def layer_forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
    if len(args) != 1:  # the order of the other arguments depends on the family
        return type(self).forward(self, *args, **kwargs)
    checkpointed = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
    if not (_CHECKPOINTS_IN_FORWARD and checkpointed):
        return _layer(self, *args, **kwargs)
    # The second pass would write to a cache again.
    no_cache = {"use_cache": False, "cache": None, "past_key_values": None}
    kwargs = {name: no_cache.get(name, value) for name, value in kwargs.items()}
    return self._gradient_checkpointing_func(functools.partial(_layer, self, **kwargs), *args)


def mask_makers(stock: Forward) -> dict[str, Forward]:
    """The functions with which a forward makes its causal masks, by name."""
    inner = inspect.unwrap(stock)
    return {name: inner.__globals__[name] for name in _MASKS if name in inner.__code__.co_names}


def _unpacked(make: Forward) -> Forward:
    return lambda *args, position_ids=None, **kwargs: make(*args, **kwargs)


@functools.cache
def stack_forward(stock: Forward) -> Forward:
    """The forward of a stack of layers, without a search for packed sequences that can't be there.

    The search reads the positions on the host, which then waits for all earlier work of the GPU.
    """
    numbered = with_globals(stock, {n: _unpacked(make) for n, make in mask_makers(stock).items()})

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        own_positions = len(args) <= 1 and kwargs.get("position_ids") is None
        return (numbered if own_positions else stock)(self, *args, **kwargs)

    return forward

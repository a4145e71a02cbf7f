"""The forwards of a decoder layer and its parts, shared by all families.

Each looks at its submodules at every call, since adapters, hooks and sharding may come after the
patch. Whatever is no longer plain is called as a module.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import corekernels as ck

from ._binding import CHECKPOINTS_IN_FORWARD, Fusion, Overlay, fusion_of, supported
from ._families import Family
from ._recompute import gate_and_project, normalise_and_project, worthwhile
from ._watch import Forward, package_of

MASKS = ("create_causal_mask", "create_sliding_window_causal_mask")


def _norm_options(family: Family, norm: Any, x: Tensor, weight: Any) -> dict[str, Any] | None:
    """The op's options, or None if it does not take this norm's weight or epsilon."""
    eps, offset = getattr(norm, family.eps), family.offset
    if weight is None or weight.shape != x.shape[-1:]:
        return None
    if not isinstance(eps, (float, int)) or eps < 0:
        return None
    return {"eps": eps, "offset": offset, "round_before_weight": not offset}


def _keeps_dtype(x: Tensor, weight: Tensor, options: dict[str, Any]) -> bool:
    """Llama's norm returns the wider of the two dtypes, and Gemma's that of x."""
    return bool(options["offset"]) or x.dtype in (weight.dtype, torch.float32)


def _normalise(x: Tensor, weight: Tensor, options: dict[str, Any]) -> Tensor:
    if _keeps_dtype(x, weight, options):
        return ck.rms_norm(x, weight, **options)
    return weight * ck.rms_norm(x, **options)


def norm_forward(fusion: Fusion, self: Any, *args: Any, **kwargs: Any) -> Tensor:
    if len(args) == 1 and not kwargs:
        x, weight = args[0], self.weight
        # Sequence parallel passes DTensors, which the op takes too.
        plain = supported(getattr(x, "_local_tensor", x), getattr(weight, "_local_tensor", weight))
        if plain and (options := _norm_options(fusion.family, self, x, weight)):
            return _normalise(x, weight, options)
    return fusion.stock(self, *args, **kwargs)


def _add(x: Tensor, branch: Tensor | None) -> Tensor:
    return x if branch is None else x + branch


def _enter(
    norm: Any, x: Tensor, branch: Tensor | None, linears: Sequence[Any]
) -> tuple[Tensor, Tensor, Sequence[Tensor]]:
    """x + branch, its norm, and if backward can recompute that, each linear layer's result."""
    if branch is not None and not _joins(x, branch):
        x, branch = x + branch, None
    fusion, options = fusion_of(norm, "norms"), None
    if fusion is not None and supported(x, weight := norm.weight):
        options = _norm_options(fusion.family, norm, x, weight)
    if options is None:
        x = _add(x, branch)
        return x, norm(x), ()
    if _keeps_dtype(x, weight, options):
        if worthwhile(linears):
            x, y, *projected = normalise_and_project(x, branch, weight, options, linears)
            return x, y, projected
        if branch is not None:
            y, x = ck.fused_add_rms_norm(x, branch, weight, **options)
            return x, y, ()
    x = _add(x, branch)
    return x, _normalise(x, weight, options), ()


def _joins(x: Tensor, branch: Tensor) -> bool:
    """Whether the norm's kernel can add these."""
    return supported(branch) and branch.shape == x.shape and x.dtype in (branch.dtype, torch.float32)


def _gate_fits(fusion: Fusion, mlp: Any) -> bool:
    return fusion.detail.fits(getattr(mlp, fusion.family.activation))


def mlp_inputs(mlp: Any) -> list[Any]:
    """The projections of an MLP's input, if we may run them in place of a call of the MLP."""
    fusion = fusion_of(mlp, "MLP")
    if fusion is None or not _gate_fits(fusion, mlp):
        return []
    return [getattr(mlp, name) for name in fusion.family.mlp_inputs]


def mlp_forward(fusion: Fusion, self: Any, *args: Any, **kwargs: Any) -> Tensor:
    if len(args) != 1 or kwargs or not _gate_fits(fusion, self):
        return fusion.stock(self, *args, **kwargs)
    return _gate(fusion, self, [getattr(self, name)(*args) for name in fusion.family.mlp_inputs])


def _gate(fusion: Fusion, mlp: Any, projected: Sequence[Tensor]) -> Tensor:
    """The rest of an MLP, after the projections of its input."""
    gate, up = projected if len(projected) == 2 else projected[0].chunk(2, dim=-1)
    down = mlp.down_proj
    if not (supported(gate, up) and gate.dtype == up.dtype and gate.shape == up.shape):
        return down(getattr(mlp, fusion.family.activation)(gate) * up)
    if worthwhile([down]):
        return gate_and_project(fusion.detail.op, gate, up, down)
    return down(fusion.detail.op(gate, up))


def attention_inputs(attention: Any) -> list[Any]:
    """The projections of an attention's input, if we may run them and pass it their results."""
    fusion = fusion_of(attention, "RoPE", called=True)
    if fusion is None or torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return []
    # The attention function would get an Overlay for the module, which others' code could notice.
    name = attention.config._attn_implementation
    attend = ALL_ATTENTION_FUNCTIONS.get(name) or fusion.detail.eager
    if package_of(attend) not in ("transformers", "corekernels"):
        return []
    return [getattr(attention, name) for name in fusion.family.attention_inputs]


def attention_forward(
    fusion: Fusion, self: Any, *args: Any, _projected: Sequence[Tensor] = (), **kwargs: Any
) -> Any:
    """The class's own forward around our RoPE, so that masks and caches stay its business."""
    if _projected:
        x, pairs = kwargs["hidden_states"], zip(fusion.family.attention_inputs, _projected, strict=True)
        self = Overlay(self, {name: _answer(x, y, getattr(self, name)) for name, y in pairs})
    return fusion.detail.forward(self, *args, **kwargs)


def _answer(x: Tensor, y: Tensor, linear: nn.Module) -> Forward:
    """A linear layer whose result for x is known."""
    return lambda given: y if given is x else linear(given)


def _branch(layer: Any, family: Family, x: Tensor, after: str | None) -> Tensor:
    x = getattr(layer, after)(x) if after else x
    return x * getattr(layer, family.branch_scale) if family.branch_scale else x


def _layer(family: Family, self: Any, hidden_states: Tensor, **kwargs: Any) -> Tensor:
    attention, mlp = self.self_attn, self.mlp
    linears = attention_inputs(attention)
    residual, x, projected = _enter(self.input_layernorm, hidden_states, None, linears)
    if projected:
        kwargs["_projected"] = projected
    x, _ = attention(hidden_states=x, **kwargs)
    x = _branch(self, family, x, family.after_attention)
    linears = mlp_inputs(mlp) if torch.is_grad_enabled() else []
    residual, x, projected = _enter(getattr(self, family.mlp_norm), residual, x, linears)
    x = _gate(mlp._corekernels, mlp, projected) if projected else mlp(x)
    return residual + _branch(self, family, x, family.after_mlp)


def layer_forward(fusion: Fusion, self: Any, *args: Any, **kwargs: Any) -> Tensor:
    defaults = fusion.detail
    renamed = "past_key_values" in kwargs and "past_key_values" not in defaults
    # The order of the other arguments depends on the family.
    if len(args) != 1 or renamed or getattr(self, "_can_checkpoint_with_cache", False):
        return type(self).forward(self, *args, **kwargs)
    kwargs = {**defaults, **kwargs}
    checkpointed = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
    if not (CHECKPOINTS_IN_FORWARD and checkpointed):
        return _layer(fusion.family, self, *args, **kwargs)
    # The second pass would write to a cache again.
    no_cache = {"use_cache": False, "cache": None, "past_key_values": None}
    kwargs = {name: no_cache.get(name, value) for name, value in kwargs.items()}
    layer = functools.partial(_layer, fusion.family, self, **kwargs)
    return self._gradient_checkpointing_func(layer, *args)


def unpacked(make_mask: Forward) -> Forward:
    return lambda *args, position_ids=None, **kwargs: make_mask(*args, **kwargs)


def stack_forward(fusion: Fusion, self: Any, *args: Any, **kwargs: Any) -> Any:
    """The forward of a stack of layers, without a search for packed sequences that can't be there.

    The search reads the positions on the host, which then waits for all earlier work of the GPU.
    """
    own_positions = len(args) <= 1 and kwargs.get("position_ids") is None
    return (fusion.detail if own_positions else fusion.stock)(self, *args, **kwargs)

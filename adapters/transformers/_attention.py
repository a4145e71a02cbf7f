"""Our attention behind transformers' attention interface.

A stack of layers hands its attentions a `Visibility` in place of a mask. Only our own code
understands that, so the stack first makes sure, at each call, that no other code would get it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

import corekernels as ck
from corekernels.adapters.torch._internals import hooks, is_compiled, keyword_hooks
from corekernels.runtime.views import round_up

from ._binding import Overlay, fusion_of, inserted_by, wrapped
from ._methods import STATE
from ._watch import changed, original, originals, unmet

_NAME = "_corekernels"
_REPLACED = ("sdpa", "eager", "flex_attention")
_SDPA = originals(F, "scaled_dot_product_attention")
_SPECIAL_ARGUMENTS = ("position_bias", "s_aux", "softcap", "debug_io")
FSDP, CAPTURING = "torch.distributed.fsdp", "transformers.utils."
"""The packages whose hooks pass on arguments and results of any type and shape."""


class Visibility(NamedTuple):
    """Which keys the queries see, as the arguments of `attention`."""

    causal: bool = True
    window: int | None = None
    mask: Tensor | None = None
    offsets: Tensor | None = None
    """Into the batch, taken as one row."""
    key_offsets: Tensor | None = None
    store: Callable[[Tensor, Tensor, int], None] | None = None
    """Takes a layer's keys and values, and its index, if a cache wants them."""
    continues: bool = False
    """Whether a cache supplies the keys."""
    documents: Callable[[], int] | None = None
    """If `offsets` ends in empty documents, it waits for the GPU and counts the others."""

    def counted(self, batch: int = 1) -> Visibility:
        """Without offsets if no row is packed, and otherwise without most empty documents.

        A few stay, so that steps share their signatures: the GPU is idle while a new one is bound.
        """
        if self.documents is None or self.offsets is None:
            return self
        count = self.documents()
        offsets = self.offsets[: round_up(count, 4) + 1] if count > batch else None
        return self._replace(offsets=offsets, documents=None)


@functools.cache
def _sdpa_caps(sdpa: Any) -> bool:
    """Whether it applies a soft cap. Some versions drop it, and others raise."""
    x = torch.arange(2.0, dtype=torch.float32, device="cpu").view(1, 1, 2, 1)
    results = [sdpa(SimpleNamespace(), x, x, x, None, softcap=cap)[0] for cap in (None, 0.1)]
    return not torch.equal(*results)


def softcap_of(config: Any, softcap: float | None) -> float | None:
    """The cap that the model's own choice of attention would apply."""
    if softcap is None or config._attn_implementation != "sdpa":
        return softcap
    return softcap if _sdpa_caps(ALL_ATTENTION_FUNCTIONS["sdpa"]) else None


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seen: Visibility,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, tokens, dim) and gives (batch, tokens, heads, dim), as all do."""
    arrays = [x.transpose(1, 2) for x in (query, key, value)]
    if seen.store:
        seen.store(arrays[1], arrays[2], module.layer_idx)
    if torch.is_autocast_enabled(device := query.device.type):
        arrays = [x.to(torch.get_autocast_dtype(device)) for x in arrays]
    batch, _, tokens, _ = query.shape
    if seen.causal and 1 < tokens < key.shape[2]:  # the rest of a static cache is empty
        arrays = [x[:, :tokens] for x in arrays]
    seen = seen if torch.compiler.is_compiling() else seen.counted()
    if seen.offsets is not None and batch > 1:
        arrays = [x.flatten(0, 1)[None] for x in arrays]
    out = ck.attention(
        *arrays,
        mask=seen.mask,
        cu_seqlens=seen.offsets,
        cu_seqlens_k=seen.key_offsets,
        causal=seen.causal,
        window=seen.window,
        scale=scaling,
        sinks=s_aux,
        softcap=softcap_of(module._module.config, softcap),
    )
    return out if len(out) == batch else out.view(batch, tokens, *out.shape[2:]), None


AttentionInterface.register(_NAME, _attend)


def choosing_ours(attention: Any) -> dict[str, Any]:
    """The attributes of an `Overlay` whose forward calls `_attend`."""
    return {"config": Overlay(attention.config, {"_attn_implementation": _NAME})}


def model_obstacle(config: Any, given: Mapping[str, Any]) -> str | None:
    """What in a model's settings, or in a call's arguments, needs the stock attention."""
    name = config._attn_implementation
    if name not in _REPLACED:
        return f"attn_implementation is {name!r}"
    if name != "eager" and not original(ALL_ATTENTION_FUNCTIONS[name]):
        return f"something else has replaced the attention function {name!r}"
    if replaced := changed(_SDPA):
        return f"something else has replaced torch's {replaced}"
    if given.get("output_attentions", config.output_attentions):
        return "output_attentions asks for the weights"
    if given.get("is_causal", getattr(config, "is_causal", None)) is False:
        return "the model is not causal"
    return next((f"the call has {n}" for n in _SPECIAL_ARGUMENTS if n in given), None)


def _reads_keywords(layer: Any) -> bool:
    """Whether a hook would see the layer's mask."""
    return not inserted_by(keyword_hooks(layer), FSDP)


def layer_obstacle(layer: Any) -> str | None:
    """Why this layer must get a stock mask."""
    own = layer.__dict__.get(STATE)
    if own is None or own.obstacle(layer) or wrapped(layer) or _reads_keywords(layer):
        return "a layer is unfused, or has a hook that sees its mask"
    name = own.detail.mixing.main
    attention = getattr(layer, name)
    if fusion_of(attention, "linear attention", called=True):  # which gets a mask of its own
        return None
    if (fusion := fusion_of(attention, "RoPE", called=True)) is None:
        return f"a {name} is hooked or unfused"
    if fusion.detail.refusal:
        return fusion.detail.refusal
    if setting := unmet(attention, fusion.detail.settings):
        return f"{setting} has changed since the patch"
    if is_compiled(layer) or is_compiled(attention):
        return "a layer is compiled"
    if attention.training and fusion.detail.drops:
        return "attention_dropout is not 0"
    if not getattr(attention, "is_causal", True):
        return "the model is not causal"
    if attention.config._attn_implementation == "eager":
        if not inserted_by(hooks(attention), CAPTURING):
            return "a hook on self_attn sees its weights"
        if not original(fusion.detail.eager, type(attention).__module__):
            return "something else has replaced eager_attention_forward"
    return None

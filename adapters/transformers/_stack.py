"""The forward of a stack of layers: it says which keys each query sees, and drops the padding."""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils
from transformers.cache_utils import DynamicCache

from corekernels.adapters.torch._internals import children_of, transforms_active

from . import _attention, _padding
from ._attention import Visibility
from ._binding import CalledOverlay, Fusion, restore_forwards, supported
from ._blocks import is_one_block
from ._delta_net import OFFSETS
from ._experts import compile_experts
from ._probes import Operators, Probe, numbers, require_same, trial
from ._reading import READING, Reading, holding
from ._watch import Forward, Unrecognised, globals_of, home_of, names_in, originals, with_globals
from ._watch import Settings as Expected

MASKS = ("create_causal_mask", "create_sliding_window_causal_mask")

_CACHES, _EMBEDS = ("cache", "past_key_values"), ("inputs_embeds", "input_embeds")
_USUAL = {"config", "attention_mask", "position_ids", "cache_position", *_CACHES, *_EMBEDS}
"""The arguments of a mask that has no overlay, under their names in any version."""
_BY_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")
"""The arguments from which we drop the padding."""
_LEAK = (
    "corekernels: position_ids marks packed documents, but delta-rule layers carry their state "
    f"from one into the next, as in the stock model. To keep them apart, also pass {OFFSETS}."
)

_IGNORED = (
    f"corekernels: this call's attention ignores {OFFSETS}, as the stock model's does, so packed "
    "documents see each other. Pass position_ids, use_cache=False and no attention_mask."
)


class Settings(NamedTuple):
    numbered: Forward
    """The class's forward, without a search for packed sequences."""
    ours: Forward
    """The class's forward, with `our_maker`s."""
    parameters: tuple[str, ...]
    unpad: bool | None
    """As given to `patch`."""
    note: Callable[[str, str], None]
    """Adds to the report that a call left a part, and why."""
    refusal: str | None = None
    """Why its layers can't be given our masks."""
    embeds: bool = False
    """Whether it does nothing with `input_ids` but look them up in `embed_tokens`."""
    token_wise: bool = False
    """Whether, beyond that, only its layers and RoPE depend on a token's place."""
    passes_others: bool = False
    """Whether its layers get the keywords that it does not know."""
    resting_on: Expected = ()
    """The attributes from which the last two come."""


@dataclass
class _Call:
    """What the mask makers need to know of the stack's call."""

    stack: Any
    settings: Settings
    given: dict[str, Any]
    seen: Visibility | None = None
    """Without the window. It is found once for all kinds of layer."""


_CALL: ContextVar[_Call] = ContextVar("call")


def _first(given: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((given[name] for name in names if given.get(name) is not None), None)


def _may_wait(x: Tensor) -> bool:
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def _has_overlay(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return bool(args) or not kwargs.keys() <= _USUAL


def unpacked(make_mask: Forward) -> Forward:
    """The search reads the positions on the host, which waits for all earlier work of the GPU."""
    return lambda *args, position_ids=None, **kwargs: make_mask(*args, **kwargs)


def our_maker(stock: Forward, sliding: bool) -> Forward:
    def make(*args: Any, **kwargs: Any) -> Any:
        call = _CALL.get()
        if call.given.get("position_ids") is None:
            kwargs.pop("position_ids", None)
        if _has_overlay(args, kwargs):
            call.settings.note("attention", "the mask has an overlay")
            return stock(*args, **kwargs)
        config, cache = kwargs["config"], _first(kwargs, _CACHES)
        if cache is not None and (type(cache) is not DynamicCache or cache.get_seq_length()):
            return _continuing(call, config, stock(**kwargs))
        call.seen = call.seen or _visibility(call, kwargs)
        if call.seen is None or (sliding and not config.sliding_window):
            return stock(**kwargs)
        return call.seen._replace(window=config.sliding_window) if sliding else call.seen

    return make


def _continuing(call: _Call, config: Any, made: Any) -> Any:
    """The cache knows where its keys lie, so the mask is the one that transformers has `made`."""
    if config._attn_implementation == "sdpa" and (made is None or not torch.is_grad_enabled()):
        return Visibility(causal=made is None, mask=made, continues=True)
    call.settings.note("attention", "a call continued a cache, with gradients or without sdpa")
    return made


def _warn_of_ignored_offsets(stack: Any, given: dict[str, Any]) -> None:
    """For a call whose documents are cut as the stock model would cut them."""
    if given.get(OFFSETS) is None or "flash" in stack.config._attn_implementation:
        return
    if getattr(given.get("attention_mask"), "ndim", 2) != 2:  # which may part them itself
        return
    masked = _first(given, ("attention_mask", *_CACHES)) is not None
    if masked or given.get("position_ids") is None or _makes_cache(stack, given):
        warnings.warn(_IGNORED, stacklevel=1)


def _makes_cache(stack: Any, given: dict[str, Any]) -> bool:
    asked = stack.config.use_cache if given.get("use_cache") is None else given["use_cache"]
    return asked and not (stack.gradient_checkpointing and stack.training)


def _with_tail(stack: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Delta rules take a padded tail as a document too, unless a cache would keep its state."""
    offsets, tokens = given.get(OFFSETS), _first(given, ("input_ids", "inputs_embeds"))
    if offsets is None or tokens is None or not any(map(_padding.is_recurrent, stack.layers)):
        return given
    if _makes_cache(stack, given) or _first(given, _CACHES) is not None:
        return given
    return given | {OFFSETS: F.pad(offsets, (0, 1), value=tokens.shape[:2].numel())}


def _visibility(call: _Call, kwargs: dict[str, Any]) -> Visibility | None:
    """For a call with no earlier keys."""
    x, mask = _first(kwargs, _EMBEDS), kwargs.get("attention_mask")
    if not (supported(x) and x.numel()):
        return None
    if mask is not None:
        if mask.shape != x.shape[:2]:
            call.settings.note("attention", "attention_mask is not (batch, tokens)")
            return None
        real = mask.to(x.device, torch.bool, copy=True)  # backward reads it
        if not (_may_wait(x) and real.all()):
            _warn_of_ignored_offsets(call.stack, call.given)
            if kwargs["config"]._attn_implementation != "eager":
                return Visibility(mask=real[:, None, None])
            call.settings.note("attention", "eager attention gives padded positions other values")
            return None
    return _packed(call, kwargs, x)


def _packed(call: _Call, kwargs: dict[str, Any], x: Tensor) -> Visibility | None:
    (batch, width, _), offsets = x.shape, call.given.get(OFFSETS)
    if offsets is not None:  # a collator may have padded the row beyond them
        return Visibility(offsets=F.pad(offsets.to(x.device), (0, 1), value=batch * width))
    positions = kwargs.get("position_ids")
    if positions is None or _first(kwargs, ("attention_mask", *_CACHES)) is not None:
        return Visibility()  # then transformers looks for no documents either
    if positions.ndim != 2 or positions.shape[1] != width or not _may_wait(x):
        return None
    seen, layers = _padding.packed(positions, batch, x.device), call.stack.layers
    recurrent = any(map(_padding.is_recurrent, layers))
    if batch == 1 and not recurrent and layers and is_one_block(layers[0]):
        return seen  # the GPU is idle from the wait to the next launch, so the block waits itself
    if (seen := seen.counted(batch)).offsets is not None and recurrent:
        warnings.warn(_LEAK, stacklevel=1)
    return seen


def attention_obstacle(stack: Any, given: dict[str, Any]) -> str | None:
    mask, own = given.get("attention_mask"), stack._corekernels
    if why := "it is in skip" if "attention" in own.skip else own.detail.refusal:
        return why
    if mask is not None and not (type(mask) is Tensor and mask.ndim == 2):
        return "attention_mask is not (batch, tokens)"
    if why := _attention.model_obstacle(stack.config, given):
        return why
    return next(filter(None, map(_attention.layer_obstacle, stack.layers)), None)


def _run(call: _Call, given: dict[str, Any]) -> Any:
    with holding(_CALL, call), compile_experts(call.stack):
        return call.settings.ours(call.stack, **given)


def _may_unpad(call: _Call, needed: Tensor | None) -> bool:
    stack, given, unpad = call.stack, call.given, call.settings.unpad
    mask, positions = given.get("attention_mask"), given.get("position_ids")
    if unpad is False or mask is None or not mask.numel() or not _may_wait(mask):
        return False
    if _first(given, (*_CACHES, "cache_position", OFFSETS)) is not None:
        return False
    others = (given.get(name) for name in call.settings.parameters if name not in _BY_TOKEN)
    if any(isinstance(each, (Tensor, list, tuple)) for each in others):
        return False  # such as the places of an image
    if given.get("output_router_logits", getattr(stack.config, "output_router_logits", False)):
        return False  # the balancing loss lays them beside the mask
    shown = given.get("output_hidden_states", stack.config.output_hidden_states)
    if not unpad and (needed is None or shown):
        return False
    if needed is not None and needed.shape != mask.shape:
        return False
    tokens = [given[n] for n in ("input_ids", "inputs_embeds") if given.get(n) is not None]
    if len(tokens) != 1 or tokens[0].shape[:2] != mask.shape or tokens[0].is_meta:
        return False
    return positions is None or positions.shape in (mask.shape, (1, mask.shape[1]))


def _without_padding(call: _Call, needed: Tensor | None) -> Any:
    """The stack's output, or None if every token must be run."""
    stack, given, config = call.stack, dict(call.given), call.stack.config
    if why := _padding.obstacle(stack):
        return call.settings.note("padding", why)
    mask, positions = given.pop("attention_mask").bool(), given.get("position_ids")
    needed = torch.zeros_like(mask) if needed is None else needed.to(mask.device)
    real, wanted = torch.stack([mask, needed]).cpu().numpy()
    if real.all():
        call.seen = Visibility()
        return None
    if config._attn_implementation == "eager" and (wanted & ~real).any():
        return None
    caching = _makes_cache(stack, given)
    recurrent = any(map(_padding.is_recurrent, stack.layers))
    if recurrent and caching:
        return call.settings.note("padding", "with use_cache, a delta rule's state takes it in")
    if recurrent and not _padding.only_trails(real, wanted):
        return call.settings.note("padding", "a delta rule can lose only the padding on the right")
    x = given.get("inputs_embeds")
    x = stack.embed_tokens(given.pop("input_ids")) if x is None else x
    if not supported(x):
        return _run(call, given | {"inputs_embeds": x, "attention_mask": mask})
    furthest = real.shape[1] - 1 if positions is None else np.argmax(positions.cpu().numpy())
    window = getattr(config, "sliding_window", None)
    packing = _padding.pack(real, wanted, int(furthest), window, x.device)
    if recurrent:
        given[OFFSETS] = packing.seen.offsets
    cache = DynamicCache(config=config) if caching else None
    call.seen = packing.seen if cache is None else packing.storing_in(cache)
    as_dict = given.pop("return_dict", config.return_dict)
    own = packing.places[None] % real.shape[1] if positions is None else packing.drop(positions)
    given.update(inputs_embeds=packing.drop(x), position_ids=own, use_cache=False, return_dict=True)
    output = packing.restored(_run(call, given), cache)
    return output.to_tuple() if as_dict is False else output


def _forward(fusion: Fusion, self: Any, *args: Any, **kwargs: Any) -> Any:
    settings: Settings = fusion.detail
    named = dict(zip(settings.parameters, args))
    given = named | kwargs
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if not traced:
        restore_forwards(self)
    usual = not traced and len(given) == len(args) + len(kwargs)
    if usual and not transforms_active():
        if why := attention_obstacle(self, given):
            settings.note("attention", why)
            _warn_of_ignored_offsets(self, given)
        else:
            call = _Call(self, settings, given := _with_tail(self, given))
            reader, needed = READING.get() or Reading(self)
            may = reader is self and _may_unpad(call, needed)
            output = _without_padding(call, needed) if may else None
            return _run(call, given) if output is None else output
    own_positions = given.get("position_ids") is None
    return (settings.numbered if own_positions else fusion.stock)(self, *args, **kwargs)


def _trial_run(probe: Probe, makers: list[str], **given: Any) -> tuple[Tensor, Operators]:
    operators, mask = Operators(), Visibility()

    def make(*args: Any, **kwargs: Any) -> Visibility | None:
        if kwargs.get("attention_mask") is not given.get("attention_mask"):
            operators.calls.append(("its own mask", (), None))
        return None if _has_overlay(args, kwargs) else mask

    def layer(module: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("attention_mask") is not mask and not _padding.is_recurrent(module):
            operators.calls.append(("another mask", (), None))
        return x.sin() if kwargs.get(OFFSETS) is None else x.cos()

    parts: dict[str, Any] = {
        "embed_tokens": lambda ids: numbers(9, 8)[ids],
        "rotary_emb": lambda *args, **kwargs: (numbers(1), numbers(1)),
        **{name: torch.atan for name in children_of(probe.module) if "norm" in name},
    }
    parts = {name: operators.unseen(part) for name, part in parts.items()}
    parts["layers"] = [
        CalledOverlay(each, operators.unseen(functools.partial(layer, each)))
        for each in probe.module.layers
    ]
    replaced: dict[str, Any] = dict.fromkeys(makers, make)
    others = (n for n in names_in(probe.bare) if n.startswith("create_") and n not in makers)
    replaced |= dict.fromkeys(others, lambda *args, **kwargs: None)
    with operators:
        output = with_globals(probe.bare, replaced)(probe.spy(**parts), use_cache=False, **given)
    return output.last_hidden_state, operators


def _examine(probe: Probe, makers: list[str], settings: Settings) -> Settings:
    ids = torch.tensor([[3, 1, 4], [0, 5, 8]])
    expected, operators = _trial_run(probe, makers, input_ids=ids)
    with contextlib.suppress(Unrecognised), trial():
        require_same(_trial_run(probe, makers, inputs_embeds=numbers(9, 8)[ids])[0], expected)
        settings = settings._replace(embeds="its own mask" not in operators.others())
        operators.require_only("arange", "add", "mul", "select")
        joined = _trial_run(probe, makers, input_ids=ids.flip(1).view(1, 6))[0]
        require_same(joined.view(2, 3, 8).flip(1), expected)
        require_same(_trial_run(probe, makers, input_ids=ids, attention_mask=ids % 2)[0], expected)
        settings = settings._replace(token_wise=True)
        told = _trial_run(probe, makers, input_ids=ids, **{OFFSETS: ids})[0]
        settings = settings._replace(passes_others=not torch.equal(told, expected))
    return settings._replace(resting_on=probe.settings("gradient_checkpointing"))


def recognise(probe: Probe, unpad: bool | None, note: Callable[..., None]) -> Fusion:
    stock, home = probe.kind.forward, home_of(probe.bare)
    if not (names := [name for name in MASKS if name in names_in(stock)]):
        raise Unrecognised("its forward makes no causal mask")
    watch = originals(home, *names) + globals_of(stock)
    if hasattr(masking_utils, search := "find_packed_sequence_indices"):
        watch += originals(masking_utils, search)
    makers = {name: getattr(home, name) for name in names}
    numbered = {name: unpacked(make) for name, make in makers.items()}
    ours = {name: our_maker(make, "sliding" in name) for name, make in makers.items()}
    declared = list(inspect.signature(stock).parameters.values())[1:]
    parameters = tuple(p.name for p in declared if p.kind is p.POSITIONAL_OR_KEYWORD)
    settings = Settings(
        with_globals(stock, numbered), with_globals(stock, ours), parameters, unpad, note
    )
    try:
        with trial():
            settings = _examine(probe, names, settings)
    except Unrecognised as error:
        settings = settings._replace(refusal=f"in {probe.kind.__name__}, {error}")
    return probe.fusion("masks", _forward, settings, watch)

"""An attention module: its class's own forward around our RoPE, LoRA and attention."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

import corekernels as ck
from corekernels.ops.attention.attention import MAX_DIM

from ._attention import Visibility, choosing_ours
from ._binding import Fusion, Overlay
from ._linears import linear_children
from ._probes import Operators, Probe, Submodules, numbers, passes, require_same, trial
from ._rotary import Rope, rope_for
from ._watch import (
    Forward,
    Settings,
    Unrecognised,
    function_of,
    globals_of,
    home_of,
    names_in,
    originals,
    package_of,
    unmet,
    with_globals,
)

_PROBE = "_corekernels_probe"
_KNOWN_ARGUMENTS = {"dropout", "scaling", "softcap", "s_aux", "sliding_window", "position_ids"}
_FOR_SINKS = ("cat", "max", "sub", "logsumexp", "sigmoid")
AttentionInterface.register(_PROBE, lambda module, *args, **kwargs: module.attend(*args, **kwargs))


class Whole(NamedTuple):
    """An attention that is no more than `qkv_projection`, `attention` and a linear layer.

    Strings name its submodules and parameters.
    """

    norms: tuple[str, ...]
    output: str
    rope: Rope
    rotated: Forward
    """The class's forward without RoPE, which can be given finished heads."""
    head_dim: int
    scale: float | None
    softcap: float | None
    sinks: str | None


class Form(NamedTuple):
    forward: Forward
    """The class's, around our RoPE."""
    eager: Any
    ropes: dict[str, Rope]
    refusal: str | None = None
    """Why it can't be given our attention."""
    settings: Settings = ()
    """On which the following rest."""
    drops: bool = False
    """Whether it has dropout in training."""
    token_wise: bool = False
    """Whether only RoPE and the attention function depend on a token's place."""
    inputs: tuple[str, ...] = ()
    """The projections of its input."""
    whole: Whole | None = None

    def fits(self, attention: Any) -> bool:
        return not unmet(attention, self.settings)


def takes_overlay(attention: Any, form: Form) -> bool:
    """The attention function gets it for the module, which others' code could notice."""
    attend = ALL_ATTENTION_FUNCTIONS.get(attention.config._attn_implementation) or form.eager
    return attend is form.eager or package_of(attend) in ("transformers", "corekernels")


def _answer(x: Tensor, y: Tensor, linear: nn.Module) -> Forward:
    """A linear layer whose result for x is known."""
    return lambda given: y if given is x else linear(given)


def _forward(
    fusion: Fusion,
    self: Any,
    *args: Any,
    _projected: Sequence[Tensor] = (),
    _heads: Sequence[Tensor] = (),
    **kwargs: Any,
) -> Any:
    """It may get its input and that one's projections, or even the finished `_heads`."""
    form: Form = fusion.detail
    forward, known = form.forward, linear_children(self, fusion)
    if known and not takes_overlay(self, form):
        known = {}
    if any(type(each) is Visibility for each in (*args, *kwargs.values())):
        known |= choosing_ours(self)
    if _heads and form.whole:
        known |= {name: lambda _, y=y: y for name, y in zip(form.inputs, _heads, strict=True)}
        known |= dict.fromkeys(form.whole.norms, lambda y: y)
        forward = form.whole.rotated
    elif _projected:
        pairs = zip(form.inputs, _projected[1:], strict=True)
        known |= {name: _answer(_projected[0], y, getattr(self, name)) for name, y in pairs}
    return forward(Overlay(self, known) if known else self, *args, **kwargs)


class _Opaque:
    """A layer's index that can only be passed on."""

    def __eq__(self, other: object = None) -> NoReturn:
        raise Unrecognised("it reads layer_idx")

    __bool__ = __eq__


class _Run:
    """One trial of the forward, with some functions for its RoPE. It keeps what `attend` got."""

    def __init__(self, probe: Probe, ropes: dict[str, Forward], x: Tensor, **given: Any) -> None:
        self.operators = operators = Operators()
        self.parts, mask = Submodules(probe.module, operators), Visibility()
        rotations = {name: operators.unseen(rope) for name, rope in ropes.items()}
        forward = with_globals(probe.bare, rotations) if ropes else probe.bare
        own = {"attend": operators.unseen(self._attend), "config___attn_implementation": _PROBE}
        self.spy = probe.spy(**self.parts.stand_ins, **own)
        given = {"position_embeddings": numbers(2, 1), "attention_mask": mask} | given
        with operators:
            self.result = forward(self.spy, hidden_states=x, **given)[0]
        if not hasattr(self, "heads") or self.mask is not mask:
            raise Unrecognised("it does not hand its mask to the attention interface")

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any) -> Any:
        self.heads, self.mask, self.options = (
            [x.transpose(1, 2) for x in (q, k, v)],
            attention_mask,
            options,
        )
        self.attended = v.repeat_interleave(q.shape[1] // v.shape[1], 1).transpose(1, 2).cos()
        return self.attended, None


def _check_attention(run: _Run, eager: Any) -> None:
    """The family's own function computes what ours does from the same arguments."""
    options = {name: value for name, value in run.options.items() if value is not None}
    if unknown := options.keys() - _KNOWN_ARGUMENTS:
        raise Unrecognised(f"it passes {', '.join(sorted(unknown))} to the attention function")
    if max(x.shape[-1] for x in run.heads) > MAX_DIM:
        raise Unrecognised(f"the heads are wider than {MAX_DIM}")
    q, k, v = run.heads
    q = q * (options.get("softcap", 1) / options.get("scaling", 1) / q.shape[-1] ** 0.5)
    causal = torch.full((1, 1, 3, 3), -torch.inf).triu(1)
    with Operators() as operators:
        stock = eager(
            run.spy, *(x.transpose(1, 2) for x in (q, k, v)), causal, **options | {"dropout": 0.0}
        )
    operators.require_only("bmm", "mul", "div", "tanh", "add", "_softmax", *_FOR_SINKS)
    ours: Any = {"scale": options.get("scaling"), "softcap": options.get("softcap")}
    require_same(ck.attention(q, k, v, sinks=options.get("s_aux"), **ours), stock[0], 1e-3)


def _whole(probe: Probe, form: Form, name: str, plain: _Run) -> Whole:
    rope, dim, stored = form.ropes[name], plain.heads[0].shape[-1], []

    def update(k: Tensor, v: Tensor, layer: int, *args: Any, **kwargs: Any) -> Any:
        assert layer is probe.spy().layer_idx
        stored.append((k, v))
        return k, v

    cache = SimpleNamespace(update=update)
    keyword = "cache" if "cache" in probe.bare.__code__.co_varnames else "past_key_values"
    x, tables = numbers(1, 3, 8), rope.tables(dim)
    run = _Run(probe, {name: rope.stock}, x, position_embeddings=tables, **{keyword: cache})
    run.operators.require_only()
    *calls, (output, attended, result) = run.parts.calls
    made = {each: (given, y) for each, given, y in calls}
    norms = tuple(each for each in made if each not in form.inputs)
    assert len(form.inputs) == 3 and len(norms) in (0, 2) and len(made) == len(calls)
    assert rope.pairs == "halves" and result is run.result
    q, k, v = (made[each][1].unflatten(-1, (-1, dim)) for each in form.inputs)
    assert all(made[each][0].shape[-1] == dim for each in norms)
    if norms:  # its stand-ins treat each element alone
        q, k = (run.parts.stand_ins[each](y) for each, y in zip(norms, (q, k), strict=True))
    require_same([*ck.qk_norm_rope(q, k, *tables, rotary_dim=dim), v], run.heads)
    require_same(run.attended.flatten(2), attended)
    require_same([(run.heads[1].transpose(1, 2), run.heads[2].transpose(1, 2))], stored)
    sinks = [n for n, t in probe.tensors.items() if t is run.options.get("s_aux")]
    assert len(sinks) == (run.options.get("s_aux") is not None)
    rotated = with_globals(probe.kind.forward, {name: _unrotated})
    options = (run.options.get("scaling"), run.options.get("softcap"), sinks[0] if sinks else None)
    return Whole(norms, output, rope, rotated, dim, *options)


def _unrotated(q: Tensor, k: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    return q, k


def _examine(probe: Probe, form: Form, rotations: Sequence[str]) -> Form:
    x, none = numbers(1, 3, 8), dict.fromkeys(rotations, _unrotated)
    probe.replaced["layer_idx"] = _Opaque()
    if not passes(_Run, probe, none, x):  # then it is a setting, and each layer has its own probe
        del probe.replaced["layer_idx"]
    run = _Run(probe, none, x)
    _check_attention(run, form.eager)
    inputs = tuple(name for name, given, _ in run.parts.calls if given is x)
    form = form._replace(drops=bool(run.options.get("dropout")), inputs=inputs)
    with contextlib.suppress(Unrecognised), trial():
        run.operators.require_only(
            "cat", "mul", "sigmoid", "add", "constant_pad_nd", "new_empty", "copy_", "unbind"
        )
        moved = _Run(probe, none, x.transpose(0, 1))
        require_same(
            [y.transpose(0, 1) for y in (*moved.heads, moved.result)], [*run.heads, run.result]
        )
        form = form._replace(token_wise=True)
    for name in form.ropes:
        with contextlib.suppress(Unrecognised), trial():
            form = form._replace(whole=_whole(probe, form, name, run))
    return form._replace(settings=probe.settings())


def recognise(probe: Probe) -> Fusion:
    home, stock = home_of(probe.bare), probe.kind.forward
    rotations = [n for n in names_in(stock) if re.match(r"apply_.*rot", n) and n in vars(home)]
    helpers = {
        h
        for n in rotations
        for h in names_in(function_of(vars(home)[n]))
        if callable(vars(home).get(h))
    }
    watch = originals(home, *rotations, *helpers, *{"rotate_half"} & vars(home).keys())
    watch += tuple(item for item in globals_of(stock) if item[1] not in rotations)
    ropes = {}
    for name in () if "RoPE" in probe.skip else rotations:
        with contextlib.suppress(Unrecognised):
            ropes[name] = rope_for(getattr(home, name))
    ours = {name: rope.function() for name, rope in ropes.items()}
    eager = getattr(home, "eager_attention_forward", None)
    form = Form(with_globals(stock, ours) if ours else stock, eager, ropes)
    try:
        with trial():
            form = _examine(probe, form, rotations)
    except Unrecognised as error:
        if not ropes:
            raise
        form = form._replace(refusal=f"in {probe.kind.__name__}, {error}")
    return probe.fusion("RoPE", _forward, form, watch)

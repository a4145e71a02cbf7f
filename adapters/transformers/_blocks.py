"""A decoder layer, or a part of it, as one autograd node that replays one plan each way.

Small models are limited by the host. So what a layer consists of is worked out once, and a call
only checks a `Snapshot` and fetches the parameters.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from corekernels.adapters.torch._backend import NAMES
from corekernels.adapters.torch._internals import hooks, parameters_of
from corekernels.ops.attention.attention import Attention
from corekernels.ops.linear.lora import LoraGatedMlp, LoraLinear, LoraQkvProjection
from corekernels.ops.norms.rms_norm import RmsNorm
from corekernels.ops.shared.add import Add
from corekernels.ops.shared.chain import Step, chain, step
from corekernels.ops.shared.fp8 import KEPT, keeping_casts
from corekernels.runtime.op import Op

from ._attention import CAPTURING, Visibility, softcap_of
from ._binding import Fusion, bare, fusion_of, inserted_by, supported
from ._chains import casts_of, may_chain, run_chain
from ._heads import Whole, takes_overlay
from ._linears import Linear, autocast_dtype, linear_of
from ._methods import BLOCKS
from ._mlp import plain_mlp
from ._norms import plain_norm
from ._snapshot import Snapshot
from ._watch import Unrecognised, unmet
from ._wiring import Half, Wiring

_MOST_KEPT = 3


class _Attending(NamedTuple):
    module: Any
    fusion: Fusion
    norm: list[Step]
    projection: Step
    rest: list[Step] | None
    """What follows attention, if the module need not be called."""


class Blocks:
    """What of a layer can run as chains, for inputs of one dtype. Its output is "y"."""

    def __init__(self, fusion: Fusion, layer: Any, kind: tuple[Any, ...]) -> None:
        self.fusion, self.kind, self._wiring = fusion, kind, fusion.detail
        self._dtype, self._autocast, self._hidden, self._scales = kind
        self._precision = {"compute_dtype": NAMES[self._autocast or self._dtype], "fp8": fusion.fp8}
        self._sources: dict[str, tuple[dict[str, Any], str]] = {}
        self._shifts: dict[str, float] = {}
        self._cast: dict[str, Any] = {}
        self._watch: list[Any] = []
        self._chains: dict[Any, type[Op]] = {}
        self.attending: _Attending | None = self._attempt(self._attending, layer)
        self.feeding: list[Step] | None = self._attempt(self._feeding, layer)
        self._entering: list[Step] | None = (
            None if self.feeding else self._attempt(self._entry, layer)
        )
        self.snapshot, self._signature = Snapshot(layer, self._watch), self._fetch()[1]

    @staticmethod
    def _attempt(make: Any, *args: Any) -> Any:
        try:
            return make(*args)
        except Unrecognised:
            return None

    def _fetch(self) -> tuple[dict[str, Any], list[Any]]:
        """Sharding and casts replace parameters, or change their dtypes."""
        arrays = {wire: owner.get(name) for wire, (owner, name) in self._sources.items()}
        return arrays, [t if t is None else (type(t), t.dtype) for t in arrays.values()]

    def is_current(self, fusion: Fusion, layer: Any, kind: tuple[Any, ...]) -> bool:
        same = self.fusion is fusion and self.kind == kind and self.snapshot.holds(layer)
        return same and self._fetch()[1] == self._signature

    def _wire(self, module: Any, name: str) -> str | None:
        """A name for a parameter, or None if that is None."""
        wire, parameters = f"p{len(self._sources)}", parameters_of(module)
        self._sources[wire] = parameters, name
        _require(name in parameters and supported(parameters[name]))
        return None if parameters[name] is None else wire

    def _linear(self, module: Any, prefix: str, factors: str) -> tuple[Linear, dict[str, Any]]:
        layer: Any = linear_of(module, self.fusion.skip)
        if layer is None or not layer.joins or not layer.dtype(self._dtype, self._autocast):
            for part in module.modules():  # a cast may change that
                self._sources |= {f"p{len(self._sources)}": (parameters_of(part), "weight")}
            raise Unrecognised
        self._watch += layer.watch
        wires = {prefix + name: self._wire(layer.base, name) for name in ("weight", "bias")}
        if self.fusion.keeps_casts:
            wires[f"{prefix}weight{KEPT}"] = wire = f"{wires[prefix + 'weight']}{KEPT}"
            self._cast[wire] = layer.base
        if layer.a is not None:
            wires |= {
                factors + "a": self._wire(layer.a, "weight"),
                factors + "b": self._wire(layer.b, "weight"),
            }
            self._wire(layer.b, "bias")
        return layer, wires

    def _norm(self, module: Any, x: str, y: str, dtype: Any, recomputed: bool) -> Step:
        weight, norm = self._wire(module, "weight"), plain_norm(module, (self._hidden,))
        if norm is None or not norm.keeps(dtype):
            raise Unrecognised
        return step(
            RmsNorm.checked(**norm.options),
            y,
            x=x,
            weight=weight,
            recomputed=recomputed,
        )

    def _before(self, layer: Any, half: Half, x: str) -> tuple[list[Step], str]:
        if half.before is None:
            return [], x
        return [self._norm(getattr(layer, half.before), x, x + "_in", self._dtype, True)], x + "_in"

    def _ending(self, layer: Any, half: Half, last: Step, x: str, y: str) -> list[Step]:
        """From a half's last product, whose result is still to be named, to its sum y."""
        after, product = half.after and getattr(layer, half.after), self._autocast or self._dtype
        if type(after) is nn.Dropout and bare(after) and not (after.training and after.p):
            after = None
        scale = getattr(layer, half.scale) if half.scale else 1.0
        _require(isinstance(scale, (int, float)) and self._dtype in (product, torch.float32))
        if after is None and scale == 1:
            return [last._replace(inputs=(*last.inputs, ("residual", x)), results=(y,))]
        steps = [last._replace(results=(y + "_branch",))]
        if after is not None:
            steps.append(self._norm(after, y + "_branch", y + "_after", product, False))
        return [*steps, step(Add(float(scale)), y, x=x, branch=steps[-1].results[0])]

    def _head_norms(self, attention: Any, whole: Whole) -> tuple[dict[str, Any], float]:
        if not whole.norms:
            return {}, 0.0
        modules = [getattr(attention, name) for name in whole.norms]
        wires: Any = [self._wire(module, "weight") for module in modules]
        q, k = (plain_norm(module, (whole.head_dim,)) for module in modules)
        if not (q and k and q.options == k.options):
            raise Unrecognised
        _require(self._autocast or (q.keeps(self._dtype) and k.keeps(self._dtype)))
        if offset := q.options["offset"]:
            self._shifts |= dict.fromkeys(wires, offset)
        return {"q_norm": wires[0], "k_norm": wires[1]}, float(q.options["eps"])

    def _attending(self, layer: Any) -> _Attending:
        half = self._wiring.mixing
        attention = getattr(layer, half.main)
        fusion: Any = fusion_of(attention, "RoPE", called=True)
        _require(fusion and fusion.detail.whole)
        whole: Whole = fusion.detail.whole
        norm, x = self._before(layer, half, "x")
        wires, eps = self._head_norms(attention, whole)
        scales: dict[str, float] = {}
        for name, prefix in zip(fusion.detail.inputs, ("q_", "k_", "v_"), strict=True):
            linear, own = self._linear(getattr(attention, name), prefix, prefix)
            _require(len(linear.base.weight) % whole.head_dim == 0)
            wires, scales[prefix + "scale"] = wires | own, linear.scale
        op = keeping_casts(LoraQkvProjection).checked(
            head_dim=whole.head_dim, eps=eps, rotary_dim=None, **scales, **self._precision
        )
        projection = step(op, "q", "k", "v", x=x, cos="cos", sin="sin", **wires)

        def rest() -> list[Step]:
            _require(inserted_by(hooks(attention), CAPTURING))
            linear, own = self._linear(getattr(attention, whole.output), "", "lora_")
            op = keeping_casts(LoraLinear).checked(scale=linear.scale, **self._precision)
            last = step(op, x="attended", heads="x", **own)
            self._sinks = whole.sinks and self._wire(attention, whole.sinks)
            return self._ending(layer, half, last, "x", "middle")

        return _Attending(attention, fusion, norm, projection, self._attempt(rest))

    def _entry(self, layer: Any) -> list[Step]:
        """The norm before experts. In the chain, its backward adds the residual's gradient."""
        half = self._wiring.feeding
        _require(half.before and fusion_of(getattr(layer, half.main), "expert blocks"))
        return [
            self._norm(getattr(layer, str(half.before)), "middle", "entered", self._dtype, False)
        ]

    def _feeding(self, layer: Any) -> list[Step]:
        half = self._wiring.feeding
        fusion: Any = plain_mlp(mlp := getattr(layer, half.main))
        _require(fusion and len(fusion.detail.inputs) == 2)
        self._watch += fusion.detail.gate.watch
        norm, x = self._before(layer, half, "middle")
        wires: dict[str, Any] = {}
        linears: dict[str, Linear] = {}
        names = (*fusion.detail.inputs, fusion.detail.output)
        for name, prefix in zip(names, ("gate_", "up_", "down_"), strict=True):
            linear, own = self._linear(getattr(mlp, name), prefix, prefix)
            _require(linear.base.bias is None)
            wires, linears[prefix] = wires | own, linear
        gate, up, down = (each.base.weight.shape for each in linears.values())
        _require(gate == up and down[0] == self._hidden)  # the stock code would broadcast
        scales = {prefix + "scale": each.scale for prefix, each in linears.items()}
        op = keeping_casts(LoraGatedMlp).checked(
            activation=fusion.detail.gate.activation, **scales, **self._precision
        )
        return norm + self._ending(layer, half, step(op, x=x, **wires), "middle", "y")

    def _call(
        self, key: Any, steps: Any, results: tuple[str, ...], **given: Any
    ) -> Sequence[Tensor]:
        if (op := self._chains.get(key)) is None:
            op = self._chains[key] = chain(tuple(steps()), results)
        arrays: Any = {
            wire: owner.get(name) for wire, (owner, name) in self._sources.items()
        } | given
        for wire, linear in self._cast.items():
            arrays[wire] = casts_of(linear)
        for wire, offset in self._shifts.items():
            if wire in op.inputs:
                arrays[wire] = offset + arrays[wire].float()
        return run_chain(op, arrays)

    def _rotation(
        self, x: Tensor, arguments: dict[str, Any]
    ) -> tuple[int, dict[str, Tensor]] | None:
        """The width that is rotated, and the tables, if `qkv_projection` can make the heads."""
        tables, attending = arguments.get("position_embeddings"), self.attending
        if attending is None or type(tables) is not tuple or len(tables) != 2:
            return None
        form = attending.fusion.detail
        width = form.whole.rope.width(*tables, form.whole.head_dim)
        if width is None or unmet(attending.module, form.settings):
            return None
        (rows, tokens, _), shape = x.shape, tables[0].shape
        fits = shape[1] == tokens and shape[0] in (1, rows)
        return (width, {"cos": tables[0], "sin": tables[1]}) if fits else None

    def _to_heads(self, width: int) -> list[Step]:
        assert self.attending
        projection: Any = self.attending.projection
        return [
            *self.attending.norm,
            projection._replace(op=replace(projection.op, rotary_dim=width)),
        ]

    def heads(self, x: Tensor, arguments: dict[str, Any]) -> Sequence[Tensor]:
        """q, k and v, or nothing."""
        rotation, attending = self._rotation(x, arguments), self.attending
        if not (
            rotation and attending and takes_overlay(attending.module, attending.fusion.detail)
        ):
            return ()
        width, tables = rotation
        return self._call(width, lambda: self._to_heads(width), ("q", "k", "v"), x=x, **tables)

    def attend(self, x: Tensor, arguments: dict[str, Any]) -> Sequence[Tensor] | None:
        """The layer's result. Without `feeding` its first half's, and perhaps the norm of that.

        None if that can't be.
        """
        seen, attending = arguments.get("attention_mask"), self.attending
        if type(seen) is not Visibility or seen.continues or not (attending and attending.rest):
            return None
        if (seen.offsets is not None and x.shape[0] > 1) or not (
            rotation := self._rotation(x, arguments)
        ):
            return None
        (width, tables), whole, rest = rotation, attending.fusion.detail.whole, attending.rest
        cache = next(
            (c for n in ("cache", "past_key_values") if (c := arguments.get(n)) is not None), None
        )
        softcap, seen = softcap_of(attending.module.config, whole.softcap), seen.counted()
        given = {"mask": seen.mask, "cu_seqlens": seen.offsets, "cu_seqlens_k": seen.key_offsets}
        given = {name: t for name, t in given.items() if t is not None}

        def steps() -> list[Step]:
            op = Attention(
                causal=seen.causal,
                window=seen.window,
                window_ahead=seen.window,
                scale=whole.scale,
                softcap=softcap,
                splits=None,
                return_lse=False,
                cached=False,
            )
            wires: Any = {name: name for name in ("q", "k", "v", *given)}
            attention = step(op, "attended", sinks=self._sinks, **wires)
            return [
                *self._to_heads(width),
                attention,
                *rest,
                *(self.feeding or self._entering or ()),
            ]

        own = ("y",) if self.feeding else ("middle", "entered")[: 1 + bool(self._entering)]
        results = (*own, *"kv" * bool(seen.store or cache is not None))
        key = (width, seen.causal, seen.window, softcap, *given, *results)
        found = self._call(key, steps, results, x=x, **tables, **given)
        stored = found[len(own) :]
        if seen.store:
            seen.store(stored[0], stored[1], attending.module.layer_idx)
        elif cache is not None:
            cache.update(*(each.transpose(1, 2) for each in stored), attending.module.layer_idx)
        return found[: len(own)]

    def feed(self, x: Tensor, branch: Tensor) -> Tensor:
        """The layer's result, from the two terms of its first half's."""
        first = step(Add(), "middle", x="x", branch="branch")
        return self._call(
            "feed", lambda: [first, *(self.feeding or ())], ("y",), x=x, branch=branch
        )[0]


def _require(condition: Any) -> None:
    if not condition:
        raise Unrecognised


def blocks_of(fusion: Fusion, layer: Any, x: Tensor) -> Blocks | None:
    if "recomputed inputs" in fusion.skip or not (may_chain(x) and supported(x) and x.ndim == 3):
        return None
    wiring: Wiring = fusion.detail
    scales = [getattr(layer, half.scale) for half in wiring[:2] if half.scale]
    if not all(isinstance(scale, (int, float)) for scale in scales):
        return None
    kind, known = (x.dtype, autocast_dtype(x), x.shape[-1], scales), layer.__dict__.get(BLOCKS, ())
    blocks = next((each for each in known if each.is_current(fusion, layer, kind)), None)
    if blocks is None:
        blocks = Blocks(fusion, layer, kind)
    if not known or blocks is not known[0]:
        # A step may switch adapters off and on again. What holds other modules would keep them.
        alike = [
            b for b in known if b is not blocks and b.snapshot.modules == blocks.snapshot.modules
        ]
        layer.__dict__[BLOCKS] = (blocks, *alike[:_MOST_KEPT])
    return blocks


def is_one_block(layer: Any) -> bool:
    """Whether a recent call was one, and its submodules are as they were then."""
    whole = (
        b for b in layer.__dict__.get(BLOCKS, ()) if b.feeding and b.attending and b.attending.rest
    )
    return any(blocks.snapshot.holds(layer) for blocks in whole)

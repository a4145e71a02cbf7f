"""The five modules. They hold what the nodes leave to MNN: weights, caches and states."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, overload

import torch
from torch import Tensor
from torch.nn.functional import softplus

import corekernels.adapters.torch as ck

from ._export import Arguments, Node, exporting, floats, require_shape
from ._nodes import (
    FakeLinearOp,
    FusedAttentionOp,
    FusedLinearAttentionOp,
    FusedRoPEOp,
    MoEOp,
    attention_options,
)


def _watched(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


class _Layer(torch.nn.Module):
    """Writes its node under export, and otherwise checks the same arguments and computes."""

    _node: type[Node]

    def _call(self, *inputs: Any) -> Any:
        arguments = (*inputs, *(getattr(self, name) for name in self._node.attributes))
        if exporting():
            return self._node.apply(*arguments)
        a = self._node.named(arguments)
        self._node.check(a)
        return self._compute(a)

    def _compute(self, a: Arguments) -> Any:
        raise NotImplementedError

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._node.attributes)


class _Weighted(_Layer):
    """Bound weights sit in a tuple, where neither `state_dict` nor an exporter finds them."""

    _bound: tuple[Tensor | None, ...] = ()

    def _bind(self, **weights: tuple[Tensor | None, tuple[int | str, ...] | None]) -> None:
        """Take each weight with the shape that it needs, or None if it must be absent."""
        where = f"{self._node.kind}.bind"
        for name, (weight, shape) in weights.items():
            if shape is None and weight is not None:
                raise ValueError(f"{where}: {name} must be None for this layer, got a tensor")
            if shape is not None:
                if not isinstance(weight, Tensor):
                    raise TypeError(
                        f"{where}: {name} must be a tensor, got {type(weight).__name__}"
                    )
                require_shape(where, name, tuple(weight.shape), *shape)
        self._bound = tuple(weight for weight, _ in weights.values())

    def _weights(self) -> tuple[Any, ...]:
        if not self._bound:
            raise RuntimeError(
                f"{self._node.kind}: has no weights, so it can only be exported; "
                "call bind(...) before running it"
            )
        return self._bound

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`to`, `cuda`, `half` and the like convert the bound weights too."""
        with torch.no_grad():
            self._bound = tuple(t if t is None else fn(t) for t in self._bound)
        return super()._apply(fn, recurse)


class FakeLinear(_Weighted):
    """A linear layer whose weights stay out of the ONNX file. `bind` them to run it."""

    _node = FakeLinearOp

    def __init__(self, in_features: int, out_features: int, has_bias: bool, name: str) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.has_bias, self.name = has_bias, name

    def bind(self, weight: Tensor, bias: Tensor | None = None) -> FakeLinear:
        """Use `weight` (out_features, in_features) and `bias`, without a copy. Returns self."""
        self._bind(
            weight=(weight, (self.out_features, self.in_features)),
            bias=(bias, (self.out_features,) if self.has_bias else None),
        )
        return self

    def forward(self, x: Tensor) -> Tensor:
        return self._call(x)

    def _compute(self, a: Arguments) -> Tensor:
        return ck.linear(a.x, *self._weights())


class MoE(_Weighted):
    """The weighted sum of each token's experts. `bind` their weights to run it."""

    _node = MoEOp

    def __init__(self, num_experts: int, top_k: int, layer_id: int) -> None:
        super().__init__()
        self.num_experts, self.top_k, self.layer_id = num_experts, top_k, layer_id

    def bind(self, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> MoE:
        """Use these SiLU-gated experts, without a copy. Returns self.

        `w_gate` and `w_up` are (experts, inner, hidden), and `w_down` (experts, hidden, inner).
        """
        inner, hidden = ("inner", "hidden", *getattr(w_gate, "shape", ()))[-2:]
        self._bind(
            w_gate=(w_gate, (self.num_experts, inner, hidden)),
            w_up=(w_up, (self.num_experts, inner, hidden)),
            w_down=(w_down, (self.num_experts, hidden, inner)),
        )
        return self

    def forward(
        self, hidden_states: Tensor, routing_weights: Tensor, selected_experts: Tensor
    ) -> Tensor:
        return self._call(hidden_states, routing_weights, selected_experts)

    def _compute(self, a: Arguments) -> Tensor:
        return ck.moe(a.hidden_states, a.routing_weights, a.selected_experts, *self._weights())


class FusedAttention(_Layer):
    """Grouped-query attention on (batch, tokens, heads, dim), giving (batch, tokens, hidden_size).

    A mask that is None or has no axes means causal. Any other is added to the scores as it is.
    `head_dim`, unless 0, must be the heads' size. `softcap`, unless 0, is that of `attention`.

    Attributes:
        cache: The layer's `KVCache`, which grows. Put one with a capacity in its place to capture
            decoding in a CUDA graph.
    """

    _node = FusedAttentionOp
    head_dim, softcap = 0, 0.0  # for a module that was pickled without them

    def __init__(
        self,
        hidden_size: int,
        kv_cache: bool,
        name: str,
        layer_index: int = -1,
        kv_shared_layer_index: int = -1,
        head_dim: int = 0,
        softcap: float = 0.0,
    ) -> None:
        super().__init__()
        self.hidden_size, self.kv_cache, self.name = hidden_size, int(kv_cache), name
        self.layer_index, self.kv_shared_layer_index = layer_index, kv_shared_layer_index
        self.head_dim, self.softcap = int(head_dim), float(softcap)
        self.cache = ck.KVCache()
        self._owners: tuple[FusedAttention, ...] = ()  # in a tuple, so as not to be a submodule

    @property
    def output_dim(self) -> int:
        return self.hidden_size

    def reset(self) -> None:
        """Forget the tokens in this layer's own cache."""
        self.cache.reset()

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None
    ) -> Tensor:
        return self._call(query, key, value, attention_mask)

    def _compute(self, a: Arguments) -> Any:
        if self.kv_shared_layer_index >= 0:
            if not self._owners:
                raise RuntimeError(
                    f"FusedAttention: {self.name!r} uses the cache of layer "
                    f"{self.kv_shared_layer_index}; call share_caches(model) before running it"
                )
            return self._attend(self._owners[0].cache, a, None, None)
        if not self.kv_cache:
            return self._node.compute(a)
        if a.key is None or a.value is None:
            raise TypeError("FusedAttention: key and value must be tensors, got None")
        if _watched(a.key, a.value):
            # A cache holds no gradients. Adding two empty sums makes a backward raise all the same.
            a.query = a.query + (a.key[:0].sum() + a.value[:0].sum())
            a.key, a.value = a.key.detach(), a.value.detach()
        return self._attend(self.cache, a, a.key, a.value)

    def _attend(self, cache: ck.KVCache, a: Arguments, key: Any, value: Any) -> Tensor:
        options = attention_options(a)
        if (
            "mask" in options and cache.capacity is None
        ):  # then the host knows how long the cache is
            tokens, keys = a.query.shape[1], cache._longest + (0 if key is None else key.shape[1])
            if (width := a.attention_mask.shape[-1]) not in (tokens, keys):
                raise ValueError(
                    f"FusedAttention: attention_mask must have a column for each of the {keys} "
                    f"tokens, or for the {tokens} new ones, got {width}"
                )
        found: Any = cache.attend(a.query, key, value, **options)
        return found.flatten(2)


def share_caches(model: torch.nn.Module) -> None:
    """Link each `FusedAttention` in `model` that has a `kv_shared_layer_index` to that layer.

    The layer with that `layer_index` must keep a cache of its own, and run first in each step.
    """
    layers = [layer for layer in model.modules() if isinstance(layer, FusedAttention)]
    keepers = [layer for layer in layers if layer.kv_cache and layer.kv_shared_layer_index < 0]
    links = {
        layer: tuple(other for other in keepers if other.layer_index == layer.kv_shared_layer_index)
        for layer in layers
        if layer.kv_shared_layer_index >= 0
    }
    for layer, owners in links.items():
        if len(owners) != 1:
            raise ValueError(
                f"share_caches: {layer.name!r} needs one layer with layer_index "
                f"{layer.kv_shared_layer_index} and a cache of its own, got {len(owners)}"
            )
    for layer, owners in links.items():
        layer._owners = owners


def _norm(norm: Any) -> tuple[Tensor | None, float, bool]:
    if norm is None:
        return None, 0.0, False
    eps = norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps
    if norm.weight is None or eps is None:
        raise ValueError("FusedRoPE: a norm must have a weight and an eps, got None")
    return norm.weight, eps, True


class FusedRoPE(torch.nn.Module):
    """RMSNorm of each head, if a norm module is given, then the rotation of its first channels.

    Takes `(rope_cut_head_dim, num_head, kv_num_head, head_dim, name)` as MNN 3.6.1 does, or the
    older `(rope_cut_head_dim, name)`. The three sizes, unless 0, must be those of query and key.
    """

    num_head = kv_num_head = head_dim = 0  # for a module that was pickled without them

    @overload
    def __init__(self, rope_cut_head_dim: int, name: str) -> None: ...

    @overload
    def __init__(
        self, rope_cut_head_dim: int, num_head: int, kv_num_head: int, head_dim: int, name: str
    ) -> None: ...

    def __init__(  # type: ignore[misc]
        self,
        rope_cut_head_dim: int,
        num_head: Any = 0,
        kv_num_head: int = 0,
        head_dim: int = 0,
        name: str | None = None,
    ) -> None:
        super().__init__()
        if name is None and isinstance(num_head, str):
            num_head, name = 0, num_head
        if name is None:
            raise TypeError(
                "FusedRoPE: takes (rope_cut_head_dim, num_head, kv_num_head, head_dim, name) or "
                "(rope_cut_head_dim, name), got no name"
            )
        self.rope_cut_head_dim, self.name = rope_cut_head_dim, name
        self.num_head, self.kv_num_head = int(num_head), int(kv_num_head)
        self.head_dim = int(head_dim)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        cos: Tensor,
        sin: Tensor,
        q_norm: torch.nn.Module | None = None,
        k_norm: torch.nn.Module | None = None,
    ) -> tuple[Tensor, Tensor]:
        weights, epsilons, flags = zip(_norm(q_norm), _norm(k_norm), strict=True)
        sizes = (self.rope_cut_head_dim, self.num_head, self.kv_num_head, self.head_dim)
        attributes = (*sizes, *epsilons, *flags, self.name)
        return FusedRoPEOp.apply(query, key, cos, sin, *weights, *attributes)


def _updated(state: Tensor | None, new: Tensor) -> Tensor:
    """A state keeps its address, so that a CUDA graph replays, unless torch forbids the write."""
    if state is None or (not torch.compiler.is_compiling() and _frozen(state)):
        return new.detach()
    return state.copy_(new.detach())


def _refuse(gradient: Tensor) -> None:
    raise NotImplementedError("FusedLinearAttention keeps its states, and has no backward")


def _frozen(state: Tensor) -> bool:
    return state.is_inference() and not torch.is_inference_mode_enabled()


class FusedLinearAttention(_Layer):
    """A causal convolution and SiLU on qkv (batch, channels, tokens), then a linear attention.

    With `gate_fold`, gate and beta come as raw projections, and `gate_coef` and `gate_bias` have a
    number for each value head:

        gate = gate_coef * softplus(gate + gate_bias),  beta = sigmoid(beta)

    Attributes:
        conv_state, rnn_state: What earlier calls left, in float32. None before the first.
    """

    _node = FusedLinearAttentionOp
    gate_fold = False  # for a module that was pickled without these
    gate_coef: tuple[float, ...] = ()
    gate_bias: tuple[float, ...] = ()
    _folded: tuple[Any, Any] = (None, None)

    def __init__(
        self,
        name: str,
        attn_type: str,
        num_k_heads: int,
        num_v_heads: int,
        head_k_dim: int,
        head_v_dim: int,
        use_qk_l2norm: bool,
        gate_fold: bool = False,
        gate_coef: Iterable[float] | Tensor | None = None,
        gate_bias: Iterable[float] | Tensor | None = None,
    ) -> None:
        super().__init__()
        self.name, self.attn_type, self.use_qk_l2norm = name, attn_type, use_qk_l2norm
        self.num_k_heads, self.num_v_heads = num_k_heads, num_v_heads
        self.head_k_dim, self.head_v_dim = head_k_dim, head_v_dim
        self.gate_fold = gate_fold
        self.gate_coef, self.gate_bias = floats(gate_coef), floats(gate_bias)
        FusedLinearAttentionOp.widths(self)
        self.conv_state: Tensor | None = None
        self.rnn_state: Tensor | None = None

    def reset(self) -> None:
        """Start a new sequence, of any batch size."""
        self.conv_state = self.rnn_state = None

    def forward(
        self, qkv: Tensor, gate: Tensor | None, beta: Tensor | None, conv_weight: Tensor | None
    ) -> Tensor:
        return self._call(qkv, gate, beta, conv_weight)

    def _compute(self, a: Arguments) -> Tensor:
        x, widths, past = a.qkv.transpose(1, 2), FusedLinearAttentionOp.widths(a), None
        weight = None if a.conv_weight is None else a.conv_weight[:, 0]
        if a.attn_type == "short_conv":
            b, c, x = x.split(widths, 2)
            y, past = ck.short_conv(b, c, x, weight, state=self.conv_state)
            y = y[:, :, None]
        else:
            if weight is not None:
                x, past = ck.causal_conv(x, weight, state=self.conv_state)
            y = self._recur(a, *x.split(widths, 2))
        if past is not None:  # last, so that a call that raises changes nothing
            self.conv_state = _updated(self.conv_state, past)
        if y.requires_grad and not torch.compiler.is_compiling():
            y.register_hook(_refuse)
        return y

    def _gate_constants(self, a: Arguments) -> Tensor:
        """gate_coef and gate_bias on the device, kept since a CUDA graph can't capture the copy."""
        values, device = (a.gate_coef, a.gate_bias), a.gate.device
        if torch.compiler.is_compiling():
            return torch.tensor(values, dtype=torch.float32, device=device)
        if self._folded[0] != values or self._folded[1].device != device:
            with torch.inference_mode(False):
                constants = torch.tensor(values, dtype=torch.float32, device=device)
            self._folded = values, constants
        return self._folded[1]

    def _recur(self, a: Arguments, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if FusedLinearAttentionOp.folds(a):
            coef, bias = self._gate_constants(a)
            a.gate, a.beta = coef * softplus(a.gate + bias), a.beta.float().sigmoid()
        q, k = (t.unflatten(2, (a.num_k_heads, a.head_k_dim)) for t in (q, k))
        inputs = (q, k, v.unflatten(2, (a.num_v_heads, a.head_v_dim)), a.gate, a.beta)
        # Autograd allows no `out`, and must see the call in order to refuse a backward through it.
        in_place = self.rnn_state is not None and not _watched(*inputs)
        y, state = ck.linear_attention(
            *inputs,
            attn_type=a.attn_type,
            state=self.rnn_state,
            qk_l2norm=bool(a.use_qk_l2norm),
            out=(None, self.rnn_state) if in_place else None,
        )
        if not in_place:
            self.rnn_state = _updated(self.rnn_state, state)
        return y

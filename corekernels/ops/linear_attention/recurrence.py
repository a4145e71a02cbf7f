"""Attention whose memory is one matrix for each head: the gated delta rule and its relatives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from corekernels.ops.shared.host import put
from corekernels.ops.shared.offsets import count_sequences
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Array, Spec, ceil_div, next_power_of_two

from .backward import plan_backward
from .chunked import MAX_RECURRENT_TOKENS, kept_records, plan_chunked, runs_chunked
from .host import Recurrence
from .sequences import Sequences

_kernel = kernels(__file__, "recurrent.cu")

ATTN_TYPES = ("gated_delta_rule", "mamba", "rwkv", "gla", "retnet")
MAX_KEY_DIM = 256
ROWS, WARPS = 16, 8
"""In the recurrent kernel: rows of the state in a lane, and the most warps in a block."""


@dataclass(frozen=True)
class LinearAttention(Op):
    attn_type: str
    qk_l2norm: bool
    scale: float | None

    name = "linear_attention"
    inputs = ("q", "k", "v", "gate", "beta", "bonus", "state", "cu_seqlens")
    optional = (*inputs[3:], "final_state")
    differentiable = inputs[:-1]
    extras = ("records",)
    saves = (*inputs, *extras)
    row_wise = (*inputs[:5], "state")
    results = ("y", "final_state")
    in_place = {"final_state": ("state",)}
    reads_indices = True

    def row_axes(self, ndim: int) -> tuple[int, ...]:
        return (0,)

    def check(self, t: Arrays) -> Outputs:
        checks.one_of("attn_type", self.attn_type, ATTN_TYPES)
        checks.array("q", t.q, axes="batch, length, key_heads, key_dim")
        checks.array("k", t.k, dtypes=(t.q.dtype,), shape=t.q.shape, why="to match q")
        checks.array("v", t.v, dtypes=(t.q.dtype,), axes="batch, length, heads, value_dim")
        (batch, length, key_heads, dk), (heads, dv) = t.q.shape, t.v.shape[2:]
        tokens = (batch, length, heads)
        checks.array("v", t.v, shape=(*tokens, dv), why="to match the batch and length of q")
        if key_heads < 1 or heads % key_heads:
            raise ValueError(
                f"v must have a multiple of the {key_heads} heads of q and k, got {heads}"
            )
        checks.number("the last axis of q and k", dk, least=1, most=MAX_KEY_DIM)
        if t.gate is not None and t.gate.ndim == 4 and self.attn_type in ("gla", "rwkv"):
            checks.array("gate", t.gate, shape=(*tokens, dk), why="(batch, length, heads, key_dim)")
        else:
            checks.array("gate", t.gate, shape=tokens, why="(batch, length, heads)")
        checks.array("beta", t.beta, shape=tokens, why="(batch, length, heads)")
        if t.bonus is not None and self.attn_type != "rwkv":
            raise ValueError(f"bonus needs attn_type 'rwkv', got {self.attn_type!r}")
        checks.array("bonus", t.bonus, shape=(heads, dk), why="(heads, key_dim)")
        state = Spec((count_sequences("q", t.q, t.cu_seqlens), heads, dk, dv), "float32")
        why = "(sequences, heads, key_dim, value_dim)"
        checks.array("state", t.state, dtypes=("float32",), shape=state.shape, why=why)
        records = kept_records(t, Sequences(state.shape[0], length, t.cu_seqlens), self._rule(t))
        return {"y": t.v, "final_state": state, "records": records}

    def _scale(self, dk: int) -> float:
        if self.scale is not None:
            return self.scale
        return 1.0 if self.attn_type in ("mamba", "rwkv") else dk**-0.5

    def _beta(self, t: Arrays) -> Any:
        return t.beta if self.attn_type in ("gated_delta_rule", "mamba") else None

    def _rule(self, t: Arrays) -> dict[str, Any]:
        (key_heads, dk), heads = t.k.shape[2:], t.v.shape[2]
        return {
            "gate": t.gate,
            "beta": self._beta(t),
            "bonus": t.bonus,
            "scale": self._scale(dk),
            "group": heads // key_heads,
            "DELTA": self.attn_type == "gated_delta_rule",
            "RWKV": self.attn_type == "rwkv",
            "RETENTION": self.attn_type == "retnet" and t.gate is None,
            "L2NORM": self.qk_l2norm,
        }

    def forward(self, p: Plan, t: Arrays) -> None:
        sequences = Sequences.checked(p, t.cu_seqlens, t.y)
        if not t.final_state.size:
            return
        rule, dk, (heads, dv) = self._rule(t), t.k.shape[3], t.v.shape[2:]
        if runs_chunked(t, sequences):
            plan_chunked(p, t, sequences, rule)
            return
        width = max(next_power_of_two(dk), 2 * ROWS)
        strip = 4 * 32 * ROWS // width
        # A step moves whole rows of the state best. A long sequence wants more multiprocessors.
        most = WARPS if sequences.longest <= MAX_RECURRENT_TOKENS else 2
        warps = min(most, next_power_of_two(ceil_div(dv, strip)))
        parts = ceil_div(dv, strip * warps)
        p.launch(
            _kernel("linear_attention_recurrent"),
            sequences.count * heads * parts,
            32 * warps,
            **{name: getattr(t, name) for name in ("q", "k", "v", "state", "y", "final_state")},
            **rule,
            **sequences.arguments,
            parts=parts,
            DK=width,
            ROWS=ROWS,
            WHOLE=dk == width and dv % strip == 0,
        )

    def backward(self, p: Plan, t: Arrays) -> None:
        plan_backward(p, t, self._rule(t))

    def _on_host(self, t: Arrays) -> Recurrence:
        scale = self._scale(t.q.shape[3])
        return Recurrence(t, self.attn_type, self.qk_l2norm, scale, self._beta(t))

    def forward_numpy(self, t: Arrays) -> None:
        self._on_host(t).forward()
        put(t.records, 0)

    def backward_numpy(self, t: Arrays) -> None:
        self._on_host(t).backward()


def linear_attention(
    q: Array,
    k: Array,
    v: Array,
    gate: Array | None = None,
    beta: Array | None = None,
    *,
    attn_type: str = "gated_delta_rule",
    state: Array | None = None,
    cu_seqlens: Array | None = None,
    qk_l2norm: bool = False,
    scale: float | None = None,
    bonus: Array | None = None,
    out: tuple[Array | None, Array | None] | None = None,
) -> tuple[Array, Array]:
    """Update a state S of shape (key_dim, value_dim) with each token, and read it with `q`.

    With a = exp(gate), for each sequence and value head:

        gated_delta_rule  S = a S;  S += beta k (v - S^T k)^T;  y = scale S^T q
        gla, retnet       S = a S + k v^T;                      y = scale S^T q
        mamba             S = a S + beta k v^T;                 y = scale S^T q
        rwkv              y = scale (S + diag(bonus) k v^T)^T q;  S = a S + k v^T

    Backward holds a state for every 64 tokens while it runs, and none between the passes.

    Args:
        q, k: Shape (batch, length, key_heads, key_dim), with key_dim at most 256.
        v: Shape (batch, length, heads, value_dim), in their dtype. Head h uses their head
            h // (heads / key_heads).
        gate: The logarithm of the decay: (batch, length, heads). For gla and rwkv it may be
            (batch, length, heads, key_dim), one for each row of S. None is no decay, but for
            retnet a = 1 - 2**(-5 - h).
        beta: Shape (batch, length, heads), used as given. None is 1. Ignored where the
            formula has none.
        attn_type: One of the five above.
        state: S before the first token, in float32: (sequences, heads, key_dim, value_dim). None
            is zeros.
        cu_seqlens: Shape (sequences + 1,), rising from 0 to `length`: the bounds of sequences
            packed into a batch of 1. Without it each row of the batch is a sequence.
        qk_l2norm: First divide each head of `q` and `k` by sqrt(sum(x**2) + 1e-6).
        scale: By default 1 for mamba and rwkv, and 1 / sqrt(key_dim) for the others.
        bonus: For rwkv, of shape (heads, key_dim). None is ones.
        out: Where to write (y, final_state). `(None, state)` updates the state in place.

    Returns:
        (y, final_state). `y` has the shape and dtype of `v`.

    Example:
        The second token has the first one's key, so its value replaces the first.

        >>> k, v = np.ones((1, 2, 1, 1), np.float32), np.float32([[[[3]], [[5]]]])
        >>> y, state = linear_attention(k, k, v)
        >>> y.ravel(), state.ravel()
        (array([3., 5.], dtype=float32), array([5.], dtype=float32))
    """
    inputs = (q, k, v, gate, beta, bonus, state, cu_seqlens)
    options = LinearAttention.options(attn_type=attn_type, qk_l2norm=qk_l2norm, scale=scale)
    found = call(LinearAttention, inputs, options, out)
    return found[0], found[1]


linear_attention_forward, linear_attention_backward = explicit(LinearAttention, linear_attention)

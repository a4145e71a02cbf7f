"""Linear attention in NumPy, token by token. recurrent_backward.cu has backward's formulas."""

from __future__ import annotations

import numpy as np

from corekernels.ops.shared.host import Floats, f32, put, row_sum
from corekernels.runtime.op import Arrays

from .chunked import CHUNK
from .sequences import host_spans


def _read(s: Floats, x: Floats) -> Floats:
    return (x[..., None, :] @ s)[..., 0, :]


def _outer(x: Floats, y: Floats) -> Floats:
    return x[..., None] * y[..., None, :]


class Recurrence:
    def __init__(
        self, t: Arrays, kind: str, l2norm: bool, scale: float, beta: Floats | None
    ) -> None:
        self.t, self.scale, self.l2norm = t, np.float32(scale), l2norm
        self.delta, self.rwkv = kind == "gated_delta_rule", kind == "rwkv"
        self.v, self.bonus, self.weighed = f32(t.v), f32(t.bonus, 1), beta is not None
        tokens, given = (
            self.v.shape[:3],
            [f32(x).repeat(t.v.shape[2] // x.shape[2], 2) for x in (t.q, t.k)],
        )
        self.norms = [
            np.sqrt(row_sum(x * x) + np.float32(1e-6)) if l2norm else f32(1) for x in given
        ]
        self.q, self.k = (x / norm for x, norm in zip(given, self.norms, strict=True))
        self.beta = np.broadcast_to(f32(beta, 1), tokens)[..., None]
        if t.gate is not None:
            self.decay = np.exp(f32(t.gate if t.gate.ndim == 4 else t.gate[..., None]))
        else:
            lost = np.exp2(-5.0 - np.arange(tokens[2])) * (kind == "retnet")
            self.decay = np.broadcast_to(f32(1 - lost), tokens)[..., None]
        sequences = tokens[0] if t.cu_seqlens is None else len(t.cu_seqlens) - 1
        self.shape = (sequences, tokens[2], t.k.shape[3], t.v.shape[3])

    def _step(self, s: Floats, i: int) -> tuple[Floats, Floats, Floats]:
        """The next state, the decayed one, and what is written before beta."""
        decayed = s * self.decay[:, i, ..., None]
        error = self.v[:, i] - _read(decayed, self.k[:, i]) if self.delta else self.v[:, i]
        return decayed + _outer(self.k[:, i], self.beta[:, i] * error), decayed, error

    def forward(self) -> None:
        t, y = self.t, np.empty_like(self.v)
        state = f32(np.broadcast_to(f32(t.state), self.shape))
        for which, tokens in host_spans(t.cu_seqlens, y.shape[1]):
            s = state[which]
            for i in range(y.shape[1])[tokens]:
                before, s, q = s, self._step(s, i)[0], self.q[:, i]
                y[:, i] = _read(before if self.rwkv else s, q)
                if self.rwkv:
                    y[:, i] += row_sum(q * self.bonus * self.k[:, i]) * self.v[:, i]
            state[which] = s
        put(t.y, y * self.scale)
        put(t.final_state, state)

    def _states(self, s: Floats, tokens: range, every: int) -> list[Floats]:
        """Those before the first token, and before every so many after it."""
        found = [s]
        for count, i in enumerate(tokens[:-1], 1):
            s = self._step(s, i)[0]
            found += [s] * (count % every == 0)
        return found

    def _retreat(self, s: Floats, d: Floats, i: int, dy: Floats, grads: list[Floats]) -> Floats:
        (after, decayed, error), q, k = self._step(s, i), self.q[:, i], self.k[:, i]
        d = d if self.rwkv else d + _outer(q, dy)
        du = _read(d, k)
        dq, dv = _read((s if self.rwkv else after).swapaxes(2, 3), dy), self.beta[:, i] * du
        dk = _read(d.swapaxes(2, 3), self.beta[:, i] * error)
        if self.delta:
            dk, d = dk - _read(decayed.swapaxes(2, 3), dv), d - _outer(k, dv)
        own = row_sum(dy * self.v[:, i]) * self.rwkv
        dv = dv + row_sum(q * self.bonus * k) * dy * self.rwkv
        found = (dq + own * self.bonus * k, dk + own * self.bonus * q, dv)
        for out, values in zip(
            grads, (*found, (d * decayed).sum(3), du * error, own * q * k), strict=True
        ):
            out[:, i] = values
        return d * self.decay[:, i, ..., None] + _outer(q, dy) * self.rwkv

    def backward(self) -> None:
        t, (q, v) = self.t, (self.q, self.v)
        dy = np.broadcast_to(f32(t.dy) * self.scale, v.shape)
        state, dstate = (
            f32(np.broadcast_to(f32(x), self.shape)) for x in (t.state, t.dfinal_state)
        )
        dq, dk, dv, dgate, dbeta, dbonus = grads = [np.empty_like(x) for x in (q, q, v, q, v, q)]
        for which, span in host_spans(t.cu_seqlens, v.shape[1]):
            tokens = range(v.shape[1])[span]
            for chunk, kept in reversed(list(enumerate(self._states(state[which], tokens, CHUNK)))):
                own = tokens[chunk * CHUNK :][:CHUNK]
                for i, s in reversed(list(zip(own, self._states(kept, own, 1)))):
                    dstate[which] = self._retreat(s, dstate[which], i, dy[:, i], grads)
        for out, g, x, norm in zip((t.dq, t.dk), (dq, dk), (q, self.k), self.norms, strict=True):
            g = (g - x * row_sum(g * x)) / norm if self.l2norm else g
            put(out, g.reshape(*t.k.shape[:3], v.shape[2] // t.k.shape[2], q.shape[3]).sum(3))
        put(t.dv, dv)
        put(t.dgate, dgate if np.ndim(t.dgate) == 4 else dgate.sum(3))
        put(t.dbeta, dbeta.sum(3) * self.weighed)
        put(t.dbonus, dbonus.sum((0, 1)))
        put(t.dstate, dstate)

"""Low-rank factors beside the weights of an op's layers.

    y = x W^T + u B^T   with  u = x (s A)^T
    dx = dy W + du A    with  du = dy (s B),  dA = du^T x,  dB = dy^T u

The second term is a few more steps of the first one's product. Layers that share an input form a
group, whose u lie side by side in one array.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from corekernels.ops.shared.host import Floats, f32
from corekernels.runtime import checks
from corekernels.runtime.op import Arrays
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Spec, View, ceil_div, round_up

from .matrices import Dense, Term, matrix, multiply, takes_tiles

_kernel = kernels(__file__, "low_rank.cu")

_TILE, _THREADS = 16, 256
_MOST_STAGES, _HALF_OF_HOPPER = 8, 110 << 10
_MOST_PROJECTED, _MOST_DIFFERENTIATED = 64, 32  # ranks, above which cuBLAS is faster

Parts = Sequence[tuple[View, View, View]]


class _Layer(NamedTuple):
    prefix: str
    a: Any
    b: Any
    scale: float
    ranks: slice
    """Its columns of the group's u, which are padded to whole tiles."""


def _layers(op: Dense, t: Arrays, group: str) -> list[_Layer]:
    """Those that have factors."""
    found: list[_Layer] = []
    for prefix in op.adapted.get(group, ()):
        if (a := getattr(t, prefix + "a")) is not None:
            first = found[-1].ranks.stop if found else 0
            ranks = slice(first, first + round_up(a.shape[0], _TILE))
            scale = getattr(op, prefix.removeprefix("lora_") + "scale")
            found.append(_Layer(prefix, a, getattr(t, prefix + "b"), scale, ranks))
    return found


def _weight(t: Arrays, prefix: str) -> Any:
    return getattr(t, prefix.removeprefix("lora_") + "weight")


def check_factors(op: Dense, t: Arrays) -> dict[str, Spec | None]:
    """Describes each group's u."""
    found: dict[str, Spec | None] = {}
    for group, prefixes in op.adapted.items():
        for prefix in prefixes:
            (outs, ins), names = _weight(t, prefix).shape, (prefix + "a", prefix + "b")
            a, b = (getattr(t, name) for name in names)
            if (a is None) != (b is None):
                raise TypeError(f"{names[0]} and {names[1]} must be given together")
            if a is not None:
                checks.array(names[0], a, axes="rank, in_features")
                checks.number(f"the rank of {names[0]}", a.shape[0], least=1)
                checks.array(names[0], a, shape=(a.shape[0], ins), why="to match its weight")
                why = f"to match its weight and {names[0]}"
                checks.array(names[1], b, shape=(outs, a.shape[0]), why=why)
        if layers := _layers(op, t, group):
            found[group] = Spec((*t.x.shape[:-1], layers[-1].ranks.stop), op.product_dtype(t))
    return found


def _suits(*matrices: View) -> bool:
    return matrices[0].itemsize == 2 and takes_tiles(*matrices) and all(m.size for m in matrices)


def _cast(p: Plan, parts: Sequence[tuple[View, View, int, float]], _: str, dtype: str) -> None:
    sources, targets, first, scale = zip(*parts, strict=True)
    sizes = tuple(ceil_div(to.shape[0] * ceil_div(to.shape[1], 8), _THREADS) for to in targets)
    arrays: Any = {"from": sources, "to": targets, "first": first, "scale": scale}
    p.launch(_kernel("lay_out_factors"), sum(sizes), _THREADS, sizes=sizes, T=dtype, **arrays)


def _multiply(p: Plan, parts: Parts, dtype: str, flipped: bool = False, adds: bool = False) -> None:
    """Launch `thin_product` on each (wide, thin, out)."""
    wides, thins, outs = zip(*parts, strict=True)
    ranks, room = max(int(thin.shape[flipped]) for thin in thins), p.device.max_shared
    if flipped:  # blocks are many, and two share a multiprocessor
        outer, terms, room = 128, 64, min(room, _HALF_OF_HOPPER)
    else:
        outer, terms = 32, 256 if room > _HALF_OF_HOPPER else 128
    stage = 2 * terms * (outer + ranks + 8 * flipped)
    stages = min(room // stage, _MOST_STAGES)
    shared = max(stages * stage, 4 * _THREADS // outer * ranks * (outer + 4))
    sizes = tuple(ceil_div(out.shape[0], outer) for out in outs)
    p.launch(
        _kernel("thin_product"),
        sum(sizes),
        _THREADS,
        shared=shared,
        sizes=sizes,
        wide=tuple(wide.read_only() for wide in wides),
        thin=thins,
        out=outs,
        T=dtype,
        SHARED=shared,
        STAGES=stages,
        OUTER=outer,
        TERMS=terms,
        RANKS=ranks,
        FLIPPED=flipped,
        ADDS=adds,
    )


def _find_gradients(p: Plan, parts: Parts, dtype: str, _: str, adds: bool) -> None:
    """Those of all factors share a launch, which fills the card."""
    _multiply(p, parts, dtype, flipped=True, adds=adds)


class LowRank:
    """Plans the factors' part in one direction of an op."""

    def __init__(self, op: Dense, p: Plan, t: Arrays, backward: bool = False) -> None:
        self.op, self.p, self.t, self.dtype = op, p, t, op.product_dtype(t)
        self.layers = {group: _layers(op, t, group) for group in op.adapted}
        self._a: dict[str, View] = {}
        self._b: dict[str, View] = {}
        for group, layers in self.layers.items():
            if layers:
                self._lay_out(group, layers, backward)

    def _empty(self, rows: int, columns: int) -> View:
        return self.p.empty((rows, round_up(columns, 8)), self.dtype)[:, :columns]

    def _lay_out(self, group: str, layers: list[_Layer], backward: bool) -> None:
        def cast(source: View, to: View, first: int = 0, scale: float = 1.0) -> View:
            self.p.join(_cast, (source, to, first, scale), source.dtype, to.dtype, first=True)
            return to.read_only()

        ranks = layers[-1].ranks.stop
        a = self._empty(ranks, layers[0].a.shape[1])
        self._a[group] = a.read_only()
        for layer in layers:
            cast(layer.a, a[layer.ranks], scale=1.0 if backward else layer.scale)
            if backward:
                to = self._empty(layer.ranks.stop - layer.ranks.start, layer.b.shape[0])
                self._b[layer.prefix] = cast(layer.b.T, to, scale=layer.scale)
        # Forward, each B has a column for every rank of the group, so that all take the same u.
        own = {layer.prefix: (layer.b, layer.ranks.start) for layer in layers}
        for prefix in () if backward else self.op.adapted[group]:
            source, first = own.get(prefix, (layers[0].b[:0], 0))
            to = self._empty(_weight(self.t, prefix).shape[0], ranks)
            self._b[prefix] = cast(source, to, first)

    def _project(self, parts: Parts) -> None:
        """out = wide @ factor.T, for each (wide, factor, out)."""
        wides, factors, _ = zip(*parts, strict=True)
        if all(each.shape[0] <= _MOST_PROJECTED for each in factors) and _suits(*wides):
            _multiply(self.p, parts, self.dtype)
            return
        for wide, factor, out in parts:
            multiply(self.p, [wide], [matrix(self.p, factor, self.dtype).T], out)

    def term(self, group: str, x: View) -> Term | None:
        """What the factors add to the results of a group's layers."""
        if not self.layers.get(group):
            return None
        shape, kept = (x.shape[0], self._a[group].shape[0]), getattr(self.t, group)
        u = kept.reshape(*shape) if kept else self.p.empty(shape, self.dtype)
        self._project([(x, self._a[group], u)])
        return Term(u.read_only(), [self._b[prefix].T for prefix in self.op.adapted[group]])

    def term_back(self, group: str, dys: Sequence[View]) -> Term | None:
        """What they add to the gradient of its input, given those of the results."""
        if not (layers := self.layers.get(group)):
            return None
        dy_of = dict(zip(self.op.adapted[group], dys, strict=True))
        du = self.p.empty((dys[0].shape[0], layers[-1].ranks.stop), self.dtype)
        u = matrix(self.p, getattr(self.t, group), self.dtype)
        self._project([(dy_of[n.prefix], self._b[n.prefix], du[:, n.ranks]) for n in layers])
        for layer in layers:
            self._differentiate(layer.prefix + "b", u[:, layer.ranks], dy_of[layer.prefix])
        return Term(du.read_only(), [self._a[group]])

    def needs_input(self, group: str) -> bool:
        return any(self.op.wants(self.t, n.prefix + "a") for n in self.layers.get(group, ()))

    def take_input(self, group: str, term: Term | None, x: View) -> None:
        """Give `term_back`'s group its input, for the gradients of A."""
        for layer in self.layers.get(group, ()):
            assert term
            self._differentiate(layer.prefix + "a", term.left[:, layer.ranks], x)

    def _differentiate(self, name: str, thin: View, wide: View) -> None:
        out, onto = self.op.gradient_of(self.t, name)
        if not out:
            return
        is_b = name.endswith("b")
        ranks = int(out.shape[is_b])
        if ranks > _MOST_DIFFERENTIATED or not _suits(wide, thin):
            thin = matrix(self.p, thin[:, :ranks], self.dtype)
            left, right = (wide, thin) if is_b else (thin, wide)
            multiply(self.p, [left.T], [right], out, onto)
            return
        for first in range(0, ranks, _TILE):
            own = slice(first, first + _TILE)
            part = wide, thin[:, own], (out if is_b else out.T)[:, own]
            self.p.join(_find_gradients, part, self.dtype, out.dtype, bool(onto))


def host_terms(op: Dense, t: Arrays, group: str, x: Floats, count: int = 1) -> list[Floats]:
    """`LowRank.term` on the host, multiplied out for each of the group's `count` layers."""
    terms, kept = [f32(0)] * count, getattr(t, group, None)
    if kept is not None:
        kept[...] = 0
    for layer in _layers(op, t, group):
        u = op.host_matrix(t, x @ op.host_matrix(t, f32(layer.a) * np.float32(layer.scale)).T)
        terms[op.adapted[group].index(layer.prefix)] = u @ op.host_matrix(t, layer.b).T
        if kept is not None:
            kept[..., layer.ranks][..., : u.shape[1]] = u.reshape(*kept.shape[:-1], u.shape[1])
    return terms


def host_term_back(op: Dense, t: Arrays, group: str, dys: Sequence[Floats], x: Floats) -> Floats:
    """Also puts the gradients of the factors."""
    dx = f32(0)
    for layer in _layers(op, t, group):
        dy, rank = dys[op.adapted[group].index(layer.prefix)], len(layer.a)
        du = op.host_matrix(t, dy @ op.host_matrix(t, f32(layer.b) * np.float32(layer.scale)))
        u = op.host_matrix(t, getattr(t, group))[:, layer.ranks][:, :rank]
        op.put_gradient(t, layer.prefix + "a", du.T @ x)
        op.put_gradient(t, layer.prefix + "b", dy.T @ u)
        dx = dx + du @ op.host_matrix(t, layer.a)
    return dx

"""The coefficients of a manifold-constrained hyper-connection (mHC)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from corekernels.ops.shared.host import Floats, column_sum, f32, put, row_mean, row_sum, sigmoid
from corekernels.ops.shared.row_totals import row_totals
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Array, Spec, ceil_div, next_power_of_two, round_up

from .mix import StreamOp
from .projection import project, project_backward

_kernel = kernels(__file__, "sinkhorn.cu")

_THREADS = 128
_ALPHAS = ("alpha_pre", "alpha_post", "alpha_res")


@dataclass(frozen=True)
class MhcCoeffs(StreamOp):
    tmax: int
    rms_eps: float
    pre_eps: float
    sinkhorn_eps: float
    post_mult: float

    name = "mhc_coeffs"
    inputs = differentiable = ("x", "phi", "b", *_ALPHAS)
    row_wise = ("x",)
    results = ("h_pre", "h_post", "h_res")
    extras = ("m", "rstd")
    saves = (*inputs, *extras)

    def check(self, t: Arrays) -> Outputs:
        n, (*lead, _, hidden) = self.check_streams(t.x), t.x.shape
        if hidden < 1:
            raise ValueError(f"x must have at least one column, got shape {t.x.shape}")
        outputs, why = n * (n + 2), f"for {n} streams of {hidden}"
        checks.array("phi", t.phi, shape=(n * hidden, outputs), why=why)
        checks.array("b", t.b, shape=(outputs,), why=why)
        for name in _ALPHAS:
            checks.single(name, getattr(t, name))
        checks.number("tmax", self.tmax, least=1)
        checks.number("rms_eps", self.rms_eps, least=0)
        checks.number("sinkhorn_eps", self.sinkhorn_eps, least=0)
        shapes = {"h_pre": (n,), "h_post": (n,), "h_res": (n, n), "m": (outputs,), "rstd": ()}
        return {name: Spec((*lead, *shape), "float32") for name, shape in shapes.items()}

    def _launch(
        self, p: Plan, kernel: str, t: Arrays, blocks: int, names: tuple[str, ...], **more: Any
    ) -> None:
        *lead, streams, hidden = t.x.shape
        views = {name: getattr(t, name) for name in (*names, "b", *_ALPHAS, *self.extras)}
        p.launch(
            _kernel(kernel),
            blocks,
            _THREADS,
            STREAMS=streams,
            LANES=next_power_of_two(streams),
            tokens=math.prod(lead),
            inverse_cols=1 / (streams * hidden),
            **{name: view and view.merged() for name, view in views.items()},
            **vars(self),
            **more,
        )

    def forward(self, p: Plan, t: Arrays) -> None:
        partials = project(p, t.x, t.phi)
        blocks = ceil_div(partials.shape[1] * next_power_of_two(t.x.shape[-2]), _THREADS)
        more = {"partials": partials, "TILES": partials.shape[-1] // 8}
        self._launch(p, "mhc_sinkhorn", t, blocks, self.results, **more)

    def backward(self, p: Plan, t: Arrays) -> None:
        tokens, outputs = t.rstd.size, t.b.size
        padded = round_up(tokens, 16)
        blocks = ceil_div(padded * next_power_of_two(t.x.shape[-2]), _THREADS)
        shapes = {
            "g": (padded, round_up(outputs, 8)),
            "decay": (padded,),
            "terms": (outputs + 3, padded),
            "divisors": (self.tmax, 2, blocks * _THREADS),
        }
        scratch = {name: p.empty(shape, "float32") for name, shape in shapes.items()}
        incoming = tuple("d" + name for name in self.results)
        self._launch(p, "mhc_sinkhorn_backward", t, blocks, incoming, **scratch)
        if t.dx or t.dphi:
            project_backward(p, t.x, t.phi, scratch["g"], scratch["decay"], t.dx, t.dphi)
        row_totals(p, scratch["terms"][:outputs, :tokens], t.db)
        for row, name in enumerate(_ALPHAS, outputs):
            row_totals(p, scratch["terms"][row : row + 1, :tokens], getattr(t, "d" + name))

    def _alpha(self, t: Arrays) -> Floats:
        """The factor of each column of m."""
        n = t.x.shape[-2]
        return np.repeat([f32(getattr(t, name)).reshape(()) for name in _ALPHAS], (n, n, n * n))

    def _activate(self, t: Arrays, m: Floats) -> tuple[Floats, Floats]:
        """The two gates side by side, and the softmax of the matrix's rows."""
        n, z = t.x.shape[-2], m * self._alpha(t) + f32(t.b)
        matrix = z[..., 2 * n :].reshape(*z.shape[:-1], n, n)
        e = np.exp(matrix - matrix.max(-1, keepdims=True))
        return sigmoid(z[..., : 2 * n]), e / row_sum(e)

    def _iterate(self, softmax: Floats) -> tuple[Floats, list[tuple[int, Floats]]]:
        """Sinkhorn's result, and the axis and divisors of each of its steps."""
        eps, steps = np.float32(self.sinkhorn_eps), []
        matrix = softmax + eps
        for axis in [-2, *[-1, -2] * (self.tmax - 1)]:
            steps.append((axis, matrix.sum(axis, keepdims=True) + eps))
            matrix = matrix / steps[-1][1]
        return matrix, steps

    def forward_numpy(self, t: Arrays) -> None:
        n, u = t.x.shape[-2], f32(t.x).reshape(*t.x.shape[:-2], t.phi.shape[0])
        rstd = 1 / np.sqrt(row_mean(u * u) + np.float32(self.rms_eps))
        m = (u[..., None, :] @ f32(t.phi))[..., 0, :] * rstd  # token by token, as in any batch
        gates, softmax = self._activate(t, m)
        put(t.h_pre, gates[..., :n] + self.pre_eps)
        put(t.h_post, gates[..., n:] * self.post_mult)
        put(t.h_res, self._iterate(softmax)[0])
        put(t.m, m)
        put(t.rstd, rstd[..., 0])

    def backward_numpy(self, t: Arrays) -> None:
        n, (cols, outputs) = t.x.shape[-2], t.phi.shape
        gates, softmax = self._activate(t, t.m)
        (matrix, steps), dres = self._iterate(softmax), f32(t.dh_res)
        for axis, divisors in reversed(steps):
            dres = (dres - (dres * matrix).sum(axis, keepdims=True)) / divisors
            matrix = matrix * divisors
        dres = softmax * (dres - row_sum(dres * softmax))
        dz = np.concatenate([gates * (1 - gates), dres.reshape(*t.rstd.shape, n * n)], -1)
        dz[..., :n] *= f32(t.dh_pre)
        dz[..., n : 2 * n] *= f32(t.dh_post) * self.post_mult
        put(t.db, column_sum(dz))
        for name, part in zip(_ALPHAS, np.split(column_sum(dz * t.m), (n, 2 * n)), strict=True):
            put(getattr(t, "d" + name), part.sum())
        u, rstd = f32(t.x).reshape(-1, cols), t.rstd.reshape(-1, 1)
        g = (dz * self._alpha(t)).reshape(-1, outputs) * rstd
        decay = -row_sum(g * t.m.reshape(g.shape)) * rstd / cols
        put(t.dx, ((g[:, None] @ f32(t.phi).T)[:, 0] + decay * u).reshape(t.x.shape))
        put(t.dphi, u.T @ g)


def mhc_coeffs(
    x: Array,
    phi: Array,
    b: Array,
    alpha_pre: Array,
    alpha_post: Array,
    alpha_res: Array,
    *,
    tmax: int = 20,
    rms_eps: float = 1e-6,
    pre_eps: float = 0.0,
    sinkhorn_eps: float = 1e-6,
    post_mult: float = 2.0,
) -> tuple[Array, Array, Array]:
    """For each token, the weights with which `mhc_pre` and `mhc_post_res` mix its n streams.

    With u the token's streams end to end, and m and b split as n | n | n x n:

        m = (u @ phi) / sqrt(mean(u**2) + rms_eps)
        h_pre = sigmoid(alpha_pre * m1 + b1) + pre_eps
        h_post = sigmoid(alpha_post * m2 + b2) * post_mult
        h_res = sinkhorn(softmax(alpha_res * m3 + b3, axis=-1) + sinkhorn_eps)

    Sinkhorn divides by the column sums, then `tmax - 1` times by the row sums and the column
    sums, each plus `sinkhorn_eps`. Backward goes through every iteration.

    Args:
        x: Shape (..., n, hidden), with n at most 16.
        phi: Shape (n * hidden, n * n + 2 * n). It and the rest may have any floating dtype.
        b: Shape (n * n + 2 * n,).
        alpha_pre, alpha_post, alpha_res: One element each.

    Returns:
        (h_pre, h_post, h_res) in float32, with shapes (..., n), (..., n) and (..., n, n).

    Example:
        >>> x, phi, one = np.ones((2, 3), "f"), np.zeros((6, 8), "f"), np.ones((), "f")
        >>> mhc_coeffs(x, phi, np.zeros(8, "f"), one, one, one)[:2]
        (array([0.5, 0.5], dtype=float32), array([1., 1.], dtype=float32))
    """
    arrays = (x, phi, b, alpha_pre, alpha_post, alpha_res)
    options = MhcCoeffs.options(
        tmax=tmax, rms_eps=rms_eps, pre_eps=pre_eps, sinkhorn_eps=sinkhorn_eps, post_mult=post_mult
    )
    found = call(MhcCoeffs, arrays, options)
    return found[0], found[1], found[2]


mhc_coeffs_forward, mhc_coeffs_backward = explicit(MhcCoeffs, mhc_coeffs)

"""Gated activations on one array that holds the gate half and then the up half."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from corekernels.ops.shared.host import f32, put
from corekernels.ops.shared.rows import launch_rows
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import Kernel, kernels
from corekernels.runtime.views import Array, Spec

from . import gated
from .gated import GATES

_kernel = kernels(gated.__file__, "gated.cu")

# One vector a thread: a few tokens then spread over the most multiprocessors.
_HELD = 32


def halves(x: Any) -> tuple[Any, Any]:
    """The gate and up halves of a View or a NumPy array."""
    width = x.shape[-1] // 2
    return x[..., :width], x[..., width:]


@dataclass(frozen=True)
class Packed(Op):
    enable_pdl: bool

    inputs = differentiable = saves = row_wise = ("x",)
    results = ("y",)

    activation: ClassVar[str]

    def check(self, t: Arrays) -> Outputs:
        checks.array("x", t.x, axes="..., 2 * hidden")
        if t.x.shape[-1] % 2:
            raise ValueError(f"x must have an even last axis, for gate and up, got {t.x.shape}")
        return {"y": Spec((*t.x.shape[:-1], t.x.shape[-1] // 2), t.x.dtype)}

    def _launch(self, p: Plan, kernel: Kernel, t: Arrays, **arguments: Any) -> None:
        gate, up = halves(t.x)
        arguments.update(gate=gate, up=up, GATE=self.activation, overlap=self.enable_pdl)
        arguments.update(SCALED=False, gate_scale=1.0, out_scale=1.0)
        if gate.size:
            launch_rows(p, kernel, gate, mode="split", held=_HELD, fixed_width=True, **arguments)

    def forward(self, p: Plan, t: Arrays, **coded: Any) -> None:
        self._launch(p, _kernel("gated_forward"), t, y=t.y, ROUND_GATE=False, **coded)

    def backward(self, p: Plan, t: Arrays) -> None:
        dgate, dup = halves(t.dx)
        self._launch(
            p, _kernel("gated_backward"), t, dy=t.dy, dgate=dgate, dup=dup, ROUND_DUP=False
        )

    def forward_numpy(self, t: Arrays) -> None:
        gate, up = map(f32, halves(t.x))
        put(t.y, GATES[self.activation](gate)[0] * up)

    def backward_numpy(self, t: Arrays) -> None:
        (gate, up), (dgate, dup), dy = map(f32, halves(t.x)), halves(t.dx), f32(t.dy)
        f, slope = GATES[self.activation](gate)
        put(dgate, dy * up * slope)
        put(dup, dy * f)


class SiluAndMul(Packed):
    name = "silu_and_mul"
    activation = "Silu"


class GeluAndMul(Packed):
    name = "gelu_and_mul"
    activation = "Gelu"


class GeluTanhAndMul(Packed):
    name = "gelu_tanh_and_mul"
    activation = "GeluTanh"


def silu_and_mul(x: Array, *, enable_pdl: bool = True, out: Array | None = None) -> Array:
    """SwiGLU on the output of a merged gate and up projection.

        y = silu(x[..., :hidden]) * x[..., hidden:],  silu(g) = g / (1 + exp(-g))

    Computes in float32 and rounds once. `swiglu` also rounds before the product.

    Args:
        x: Shape (..., 2 * hidden).
        enable_pdl: Let the kernel be scheduled while the one before it ends, on cards with
            programmatic dependent launch. It changes no value.
        out: Where to write the result. It must not overlap `x`.

    Returns:
        An array of shape (..., hidden), with the dtype of `x`.

    Example:
        >>> silu_and_mul(np.float32([0, 20, 5, 2]))
        array([ 0., 40.], dtype=float32)
    """
    return call(SiluAndMul, (x,), SiluAndMul.options(enable_pdl=enable_pdl), out)[0]


def gelu_and_mul(x: Array, *, enable_pdl: bool = True, out: Array | None = None) -> Array:
    """`silu_and_mul` with GELU in place of SiLU.

        y = gelu(x[..., :hidden]) * x[..., hidden:],  gelu(g) = g/2 * (1 + erf(g / sqrt(2)))

    Example:
        >>> gelu_and_mul(np.float32([0, 20, 5, 2]))
        array([ 0., 40.], dtype=float32)
    """
    return call(GeluAndMul, (x,), GeluAndMul.options(enable_pdl=enable_pdl), out)[0]


def gelu_tanh_and_mul(x: Array, *, enable_pdl: bool = True, out: Array | None = None) -> Array:
    """`gelu_and_mul` with GELU in its tanh form.

        gelu(g) = g/2 * (1 + tanh(sqrt(2/pi) * (g + 0.044715 * g**3)))

    Example:
        >>> gelu_tanh_and_mul(np.float32([0, 20, 5, 2]))
        array([ 0., 40.], dtype=float32)
    """
    return call(GeluTanhAndMul, (x,), GeluTanhAndMul.options(enable_pdl=enable_pdl), out)[0]


silu_and_mul_forward, silu_and_mul_backward = explicit(SiluAndMul, silu_and_mul)
gelu_and_mul_forward, gelu_and_mul_backward = explicit(GeluAndMul, gelu_and_mul)
gelu_tanh_and_mul_forward, gelu_tanh_and_mul_backward = explicit(GeluTanhAndMul, gelu_tanh_and_mul)

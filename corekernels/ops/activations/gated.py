"""SwiGLU and GeGLU on separate gate and up arrays."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from corekernels.ops.shared.host import Floats, f32, put, rounded, sigmoid
from corekernels.ops.shared.rows import launch_elements
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Array, View

_kernel = kernels(__file__, "gated.cu")


def _silu(x: Floats) -> tuple[Floats, Floats]:
    s = sigmoid(x)
    return x * s, s + x * s * (1 - s)


def _gelu_tanh(x: Floats) -> tuple[Floats, Floats]:
    linear, square = 2 * 0.7978845608028654, np.minimum(x * x, 1e4)
    s = sigmoid(x * linear * (1 + 0.044715 * square))
    return x * s, s + x * s * (1 - s) * linear * (1 + 3 * 0.044715 * square)


# NumPy has no erf. This is the kernel's fit of the normal tail.
_TAIL = (
    -0.0702078064,
    0.211264283,
    -0.0851155501,
    0.153635694,
    0.0783921407,
    0.107471789,
    0.104559808,
    0,
)


def _gelu(x: Floats) -> tuple[Floats, Floats]:
    bell = np.exp(x * x / -2)
    tail = np.polyval(f32(_TAIL), 1 / (1 + 0.2625 * np.abs(x))) * bell
    phi = np.where(x < 0, tail, 1 - tail)
    return x * phi, phi + x * bell * 0.3989422804014327


GATES = {"Silu": _silu, "GeluTanh": _gelu_tanh, "Gelu": _gelu}
"""The value and slope of each activation in cuda/gates.cuh."""


def launch_gated(p: Plan, activation: str, gate: View, up: View, y: View) -> None:
    """y = f(gate) * up, for another op's plan."""
    plain: Any = {"SCALED": False, "gate_scale": 1.0, "out_scale": 1.0, "ROUND_GATE": True}
    plain.update(gate=gate, up=up, GATE=activation)
    launch_elements(p, _kernel("gated_forward"), y, y=y, **plain)


@dataclass(frozen=True)
class Gated(Op):
    gate_scale: float
    out_scale: float

    inputs = differentiable = saves = row_wise = ("gate", "up")
    results = ("y",)
    in_place = {"y": ("gate", "up")}

    activation: ClassVar[str]
    round_gate: ClassVar[bool] = True
    round_dup: ClassVar[bool] = False

    def row_axes(self, ndim: int) -> range:
        return range(ndim)

    def check(self, t: Arrays) -> Outputs:
        checks.array("gate", t.gate)
        checks.array("up", t.up, shape=t.gate.shape, why="to match gate")
        return {"y": t.gate}

    def _common(self, t: Arrays) -> dict[str, Any]:
        scaled = (self.gate_scale, self.out_scale) != (1, 1)
        scales = {"gate_scale": self.gate_scale, "out_scale": self.out_scale}
        return {"gate": t.gate, "up": t.up, "GATE": self.activation, "SCALED": scaled, **scales}

    def forward(self, p: Plan, t: Arrays) -> None:
        kernel = _kernel("gated_forward")
        launch_elements(p, kernel, t.gate, y=t.y, ROUND_GATE=self.round_gate, **self._common(t))

    def backward(self, p: Plan, t: Arrays) -> None:
        kernel, grads = _kernel("gated_backward"), {"dy": t.dy, "dgate": t.dgate, "dup": t.dup}
        launch_elements(p, kernel, t.gate, ROUND_DUP=self.round_dup, **grads, **self._common(t))

    def forward_numpy(self, t: Arrays) -> None:
        f, _ = GATES[self.activation](f32(t.gate) * self.gate_scale)
        put(t.y, (rounded(f, t.up.dtype) if self.round_gate else f) * f32(t.up) * self.out_scale)

    def backward_numpy(self, t: Arrays) -> None:
        f, slope = GATES[self.activation](f32(t.gate) * self.gate_scale)
        g = f32(t.dy) * self.out_scale
        put(t.dgate, g * f32(t.up) * (slope * self.gate_scale))
        put(t.dup, g * (rounded(f, t.up.dtype) if self.round_dup else f))


class SwiGlu(Gated):
    name = "swiglu"
    activation = "Silu"


class GeGlu(Gated):
    name = "geglu"
    activation = "GeluTanh"
    round_dup = True


def swiglu(
    gate: Array,
    up: Array,
    *,
    gate_scale: float = 1.0,
    out_scale: float = 1.0,
    out: Array | None = None,
) -> Array:
    """The gated activation of Llama's MLP.

        y = silu(gate * gate_scale) * up * out_scale,  silu(x) = x / (1 + exp(-x))

    silu is rounded to up's dtype before the product, as it is in an unfused model.

    Args:
        gate, up: Of one shape. Their dtypes may differ.
        out: Where to write the result. It may be `gate` or `up`.

    Returns:
        An array with the shape and dtype of `gate`.

    Example:
        >>> swiglu(np.float32([0, 20]), np.float32([5, 2]))
        array([ 0., 40.], dtype=float32)
    """
    options = SwiGlu.options(gate_scale=gate_scale, out_scale=out_scale)
    return call(SwiGlu, (gate, up), options, out)[0]


def geglu(gate: Array, up: Array, *, out: Array | None = None) -> Array:
    """The gated activation of Gemma's MLP, with GELU in its tanh form.

        y = gelu(gate) * up,  gelu(x) = x/2 * (1 + tanh(sqrt(2/pi) * (x + 0.044715 * x**3)))

    Arguments, rounding and result are as in `swiglu`.

    Example:
        >>> geglu(np.float32([0, 20]), np.float32([5, 2]))
        array([ 0., 40.], dtype=float32)
    """
    return call(GeGlu, (gate, up), GeGlu.options(gate_scale=1.0, out_scale=1.0), out)[0]


swiglu_forward, swiglu_backward = explicit(SwiGlu, swiglu)
geglu_forward, geglu_backward = explicit(GeGlu, geglu)

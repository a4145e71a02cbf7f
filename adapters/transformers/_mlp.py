"""Gated MLPs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ._activation import Gate, gate_for
from ._binding import Fusion, fusion_of, supported
from ._linears import run_linear
from ._probes import Operators, Probe, Submodules, numbers, require_same
from ._recompute import gate_and_project, worthwhile
from ._watch import Unrecognised


class Form(NamedTuple):
    """Strings name submodules."""

    inputs: tuple[str, ...]
    """The gate and up projections, or one for both."""
    activation: str
    output: str
    gate: Gate

    def fits(self, mlp: Any) -> bool:
        return self.gate.fits(getattr(mlp, self.activation))


def plain_mlp(mlp: Any) -> Fusion | None:
    """How it is patched, if we may run its parts in place of a call of it."""
    fusion = fusion_of(mlp, "MLP")
    return fusion if fusion and fusion.detail.fits(mlp) else None


def finish(fusion: Fusion, mlp: Any, projected: Sequence[Tensor]) -> Tensor:
    """The rest of an MLP, after the projections of its input."""
    form: Form = fusion.detail
    gate, up = projected if len(projected) == 2 else projected[0].chunk(2, dim=-1)
    down = getattr(mlp, form.output)
    if not (supported(gate, up) and gate.dtype == up.dtype and gate.shape == up.shape):
        return down(getattr(mlp, form.activation)(gate) * up)
    if fusion.recomputes and worthwhile([down]):
        return gate_and_project(form.gate.op, gate, up, down)
    return run_linear(down, fusion, form.gate.op(gate, up))


def _forward(fusion: Fusion, self: Any, *args: Any, **kwargs: Any) -> Tensor:
    if len(args) != 1 or kwargs or not fusion.detail.fits(self):
        return fusion.stock(self, *args, **kwargs)
    inputs = (getattr(self, name) for name in fusion.detail.inputs)
    return finish(fusion, self, [run_linear(linear, fusion, *args) for linear in inputs])


def recognise(probe: Probe) -> Fusion:
    operators, x = Operators(), numbers(1, 3, 8)
    parts = Submodules(probe.module, operators)
    with operators:
        probe.bare(probe.spy(**parts.stand_ins), x)
    operators.require_only("mul")
    inputs = {name: y for name, given, y in parts.calls if given is x}
    rest = [(name, given) for name, given, _ in parts.calls if given is not x]
    if len(rest) != 2 or len(inputs) not in (1, 2) or not operators.others() or probe.tensors:
        raise Unrecognised("its forward is not one we know: it has no gate")
    (activation, gated), (output, _) = rest
    names = tuple(sorted(inputs, key=lambda name: inputs[name] is not gated))
    real = getattr(probe.module, activation)
    form = Form(names, activation, output, gate_for(real))
    for training in (True, False):
        spy = probe.spy(**parts.stand_ins | {activation: real, "training": training})
        stock = probe.bare(spy, x)
        fusion = probe.fusion("MLP", _forward, form, settings=probe.settings())
        require_same(_forward(fusion, spy, x), stock)
    return fusion

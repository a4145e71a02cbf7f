"""Each op as `torch.ops.corekernels` operators, for tracers, modes and tensor subclasses.

An op has up to four. `<name>` returns its results and extras. `<name>_out` fills the results
that it is given. `<name>_backward` returns the gradients, and `<name>_backward_onto` adds some to
tensors. In what they return, an empty tensor stands for None.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from corekernels.runtime.lists import flattened
from corekernels.runtime.op import TRACED, Op, Stage
from corekernels.runtime.views import Array, Spec

from . import _eager
from ._backend import DTYPES, name_of
from ._internals import destroy

LIBRARY = torch.library.Library("corekernels", "FRAGMENT")

_TYPES = {"float": "float", "int": "int", "bool": "bool", "str": "str", "tuple[int, ...]": "int[]"}
_ABSENT = torch.bool  # no op returns this dtype


def begin() -> None:
    """Drop whatever an interrupted import has registered: torch defines no operator twice."""
    global LIBRARY
    destroy(LIBRARY)
    LIBRARY = torch.library.Library("corekernels", "FRAGMENT")


def run(stage: Stage, arrays: Sequence[Array], options: Any, wants: Any = ()) -> Sequence[Array]:
    """Run a stage through the dispatcher."""
    inputs, outs = arrays[: len(stage.inputs)], arrays[len(stage.inputs) :]
    if stage.op.lists:
        named = stage.grouped(dict(zip(stage.inputs, inputs, strict=True)))
        inputs = [
            named[name] or () if name in stage.op.lists else named[name] for name in stage.op.inputs
        ]
    if any(out is None for out in outs):
        made = run(stage, inputs, options, wants)
        return [new if out is None else out.copy_(new) for out, new in zip(outs, made)]
    if outs:
        getattr(torch.ops.corekernels, stage.name + "_out")(*arrays, *options)
        return outs
    if stage.backward:
        wanted = [spec.shape if spec else () for spec in wants]
        wanted.append(" ".join(spec.dtype if spec else "-" for spec in wants))
    else:
        wanted = [" ".join(wants)]
    found = getattr(torch.ops.corekernels, stage.name)(*inputs, *options, *wanted)
    return present(found)


def present(found: Any) -> list[Array]:
    outputs = (found,) if isinstance(found, torch.Tensor) else found or ()
    return [None if t.dtype == _ABSENT else t for t in outputs]


def split(stage: Stage, args: Sequence[Any]) -> tuple[Sequence[Array], tuple[Any, ...], Any]:
    """An operator's arguments as (inputs, options, wants)."""
    count, op = len(stage.inputs), stage.op
    end = count + len(op.option_types())
    options = tuple(tuple(v) if isinstance(v, list) else v for v in args[count:end])
    if not stage.backward:
        return args[:count], options, tuple(args[end].split())
    pairs = zip(args[end:-1], args[-1].split(), strict=True)
    specs = (
        None if dtype == "-" else Spec(tuple(shape), dtype, op.gradient_order)
        for shape, dtype in pairs
    )
    return args[:count], options, tuple(specs)


def _describe(stage: Stage, arrays: Sequence[Array], options: Any, wants: Any) -> list[Spec | None]:
    with stage.named_errors():
        specs = [t if t is None else Spec(tuple(t.shape), name_of(t.dtype)) for t in arrays]
        return stage.check(stage.op.with_options(options), specs, wants)


def _returned(outputs: Sequence[Array], inputs: Sequence[Array]) -> Any:
    like = next(t for t in inputs if t is not None)
    filled = tuple(like.new_empty(0, dtype=_ABSENT) if t is None else t for t in outputs)
    return filled[0] if len(filled) == 1 else filled or None


def _define(name: str, parameters: list[str], returns: int, kernel: Any, fake: Any) -> None:
    schema = f"{name}({', '.join(parameters)}) -> ({', '.join(['Tensor'] * returns)})"
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"corekernels::{name}", fake, lib=LIBRARY)


def _parameters(stage: Stage, outs: Sequence[str] = ()) -> list[str]:
    written = {name: f"({chr(ord('a') + i)}!)" for i, name in enumerate((*stage.mutates, *outs))}
    tensors = [
        f"Tensor{written.get(name, '')}{'[]' if name in stage.op.lists else '?'} {name}"
        for name in (*stage.inputs, *outs)
    ]
    options = stage.op.option_types().items()
    return tensors + [
        f"{_TYPES[kind.removesuffix(' | None')]}{'?' * kind.endswith('None')} {name}"
        for name, kind in options
    ]


def _define_stage(stage: Stage) -> None:
    def unpack(args: Sequence[Any]) -> tuple[Any, ...]:
        inputs, *rest = split(stage, args)
        return *(flattened(stage.op, inputs) if stage.op.lists else (stage, inputs)), *rest

    def kernel(*args: Any) -> Any:
        flat, inputs, options, wants = unpack(args)
        if stage.op.early and wants and not stage.backward:
            wants = (*wants, TRACED)
        return _returned(_eager.run(flat, inputs, options, wants), inputs)

    def fake(*args: Any) -> Any:
        flat, inputs, options, wants = unpack(args)
        like = next(t for t in inputs if t is not None)
        made = [
            spec and like.new_empty_strided(spec.shape, spec.strides, dtype=DTYPES[spec.dtype])
            for spec in _describe(flat, inputs, options, wants)
        ]
        return _returned(made, inputs)

    wants = ["str needs"]
    if stage.backward:
        wants = [f"SymInt[] {name}_shape" for name in stage.outputs] + ["str dtypes"]
    _define(stage.name, _parameters(stage) + wants, len(stage.outputs), kernel, fake)


def _define_out(stage: Stage) -> None:
    count = len(stage.inputs) + len(stage.op.results)

    def kernel(*args: Any) -> None:
        _eager.run(stage, args[:count], args[count:])

    def fake(*args: Any) -> None:
        _describe(stage, args[:count], args[count:], ())

    _define(stage.name + "_out", _parameters(stage, stage.op.results), 0, kernel, fake)


def define(op: type[Op]) -> None:
    _define_stage(op.forward_stage)
    if op.results and not op.lists:
        _define_out(op.forward_stage)
    if op.differentiable:
        _define_stage(op.backward_stage)
    if op.accumulates:
        _define_stage(op.onto_stage)

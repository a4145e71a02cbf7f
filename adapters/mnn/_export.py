"""One declaration of an `LlmExporter` node, written by either route of `torch.onnx.export`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

Shape = tuple[Any, ...]
"""A size that an export leaves open is anything but an int."""
Arguments = Any
"""A `_Named` with a node's inputs, as tensors or as Shapes, and its attributes."""


def floats(values: Any) -> tuple[float, ...]:
    """The type of an attribute that lists numbers. None lists none."""
    if values is None:
        return ()
    return tuple(float(x) for x in (values.tolist() if isinstance(values, Tensor) else values))


_SUFFIXES: dict[Any, str] = {int: "i", float: "f", str: "s", floats: "f"}


class _Named:
    """A namespace that torch.compile can trace, which `SimpleNamespace` is not."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)


def exporting() -> bool:
    return torch.onnx.is_in_onnx_export()


def _differs(size: Any, needed: Any) -> bool:
    return type(size) is int and type(needed) is int and size != needed


def require_shape(node: str, name: str, shape: Shape | None, *needed: int | str) -> None:
    """Check a shape, if it was given. A string stands for any size, and "..." for any axes."""
    if shape is None:
        return
    sizes, fixed = (shape[1 - len(needed) :], needed[1:]) if needed[0] == "..." else (shape, needed)
    if len(sizes) != len(fixed) or any(map(_differs, sizes, fixed)):
        raise ValueError(
            f"{node}: {name} must have shape ({', '.join(map(str, needed))}), got {tuple(shape)}"
        )


class Node:
    """`apply` takes the inputs and then the attributes. Output i has the dtype of input i."""

    kind: ClassVar[str]
    inputs: ClassVar[tuple[str, ...]]
    optional: ClassVar[tuple[str, ...]] = ()
    """Inputs that may be None outside an export."""
    attributes: ClassVar[Mapping[str, Callable[[Any], Any]]]
    later: ClassVar[tuple[tuple[str, ...], ...]] = ()
    """The attributes that MNN added, oldest group first. `apply` may lack the newest groups. Each
    is 0 or empty by default, and is then not written."""
    fixed_axes: ClassVar[int] = 1
    """How many of an output's last axes have the same size in every call."""

    @classmethod
    def shapes(cls, a: Arguments) -> list[Shape]:
        """Check the attributes and the inputs' shapes, and give those of the outputs."""
        raise NotImplementedError

    @classmethod
    def compute(cls, a: Arguments) -> Any:
        """The real result, where the arguments alone decide it."""
        raise RuntimeError(
            f"{cls.__name__} has no weights or state, so it only exports; "
            f"to compute, call the module {cls.kind}"
        )

    @classmethod
    def prepare_export(cls, a: Arguments) -> None:
        """Fill in or refuse what the node can't express."""

    @classmethod
    def named(cls, arguments: Sequence[Any]) -> Arguments:
        """Name the arguments of any generation of `apply`, which their number tells apart."""
        names = [*cls.inputs, *cls.attributes]
        given = names
        for group in cls.later[::-1]:
            if len(arguments) < len(given):
                given = [name for name in given if name not in group]
        if len(arguments) != len(given):
            later = ", then ".join(f"({', '.join(group)})" for group in cls.later[::-1])
            raise TypeError(
                f"{cls.kind}: takes {', '.join(names)}{later and ', or these without '}{later}; "
                f"got {len(arguments)} arguments"
            )
        named = dict(zip(given, arguments, strict=True))
        for name, kind in cls.attributes.items():
            named[name] = kind(named.get(name, None if kind is floats else 0))
        return _Named(named)

    @classmethod
    def written(cls, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """The attributes that go into the file."""
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in attributes.items()
            if value or not any(name in group for group in cls.later)
        }

    @classmethod
    def check(cls, a: Arguments) -> list[Shape]:
        """`shapes`, from tensors."""
        shapes: dict[str, Shape | None] = dict.fromkeys(cls.inputs)
        for name in cls.inputs:
            given = getattr(a, name)
            if isinstance(given, Tensor):
                shapes[name] = _shape(given)
            elif given is not None or name not in cls.optional or exporting():
                raise TypeError(f"{cls.kind}: {name} must be a tensor, got {type(given).__name__}")
        return cls.shapes(_Named(shapes | {n: getattr(a, n) for n in cls.attributes}))

    @classmethod
    def apply(cls, *arguments: Any) -> Any:
        a = cls.named(arguments)
        if not exporting():
            cls.check(a)
            return cls.compute(a)
        cls.prepare_export(a)
        shapes, tensors = cls.check(a), [getattr(a, name) for name in cls.inputs]
        attributes = {name: getattr(a, name) for name in cls.attributes}
        if torch.jit.is_tracing():
            ranks = {name: getattr(a, name).ndim for name in cls.inputs}
            return _Legacy.apply(_Traced(cls, shapes, ranks, attributes), *tensors)
        # The dynamo route ignores `symbolic`, and would trace the placeholders instead.
        dtypes, attributes = [t.dtype for t in tensors[: len(shapes)]], cls.written(attributes)
        found = torch.onnx.ops.symbolic_multi_out(
            f"LlmExporter::{cls.kind}", tensors, attributes, dtypes=dtypes, shapes=shapes, version=1
        )
        return _one_or_all([t.to(tensors[0].device) for t in found])


@dataclass
class _Traced:
    """What the legacy route's `symbolic` needs to know of the example call."""

    node: type[Node]
    shapes: list[Shape]
    ranks: dict[str, int]
    attributes: dict[str, Any]


class _Legacy(torch.autograd.Function):
    """Writes a node under `dynamo=False`."""

    @staticmethod
    def forward(ctx: Any, traced: _Traced, *tensors: Tensor) -> Any:
        """Placeholders, for the tracer."""
        return _one_or_all([t.new_zeros(s) for t, s in zip(tensors, traced.shapes)])

    @staticmethod
    def symbolic(graph: Any, traced: _Traced, *values: Any) -> Any:
        node, a = traced.node, dict(traced.attributes)
        attributes = {f"{n}_{_SUFFIXES[node.attributes[n]]}": x for n, x in node.written(a).items()}
        for name, value in zip(node.inputs, values, strict=True):  # None for what is not inferred
            a[name] = tuple(value.type().varyingSizes() or [None] * traced.ranks[name])
        shapes, fixed = node.shapes(_Named(a)), -node.fixed_axes
        made = graph.op(f"LlmExporter::{node.kind}", *values, **attributes, outputs=len(shapes))
        for at, output in enumerate(made if len(shapes) > 1 else [made]):
            sizes = [*shapes[at][:fixed], *traced.shapes[at][fixed:]]
            output.setType(values[at].type().with_sizes(sizes))
        return made


def _shape(tensor: Tensor) -> Shape:
    if not torch.jit.is_tracing():
        return tuple(tensor.shape)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        return tuple(map(int, tensor.shape))  # the example's, on which no node depends


def _one_or_all(tensors: Sequence[Tensor]) -> Any:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)

"""The one declaration of an op, from which every way of calling it is derived."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

from . import checks
from .views import Array, Spec

if TYPE_CHECKING:
    from .pieces import Pieces
    from .plan import Device, Plan


class Arrays:
    """A call's arrays by name: Specs in `check`, Views in a plan, NumPy arrays on the host.

    One that was not given or is not wanted is None. The gradient of `x` is `dx`. In the forward
    direction `needs` lists the inputs whose gradients will be asked for.
    """

    def __init__(self, **arrays: Any) -> None:  # torch.compile can't trace a SimpleNamespace
        for name, array in arrays.items():
            setattr(self, name, array)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...


Outputs = Mapping[str, Spec | None]
Cuts = tuple[int | None, ...]
"""For each axis of an array, the one of `Op.row_axes` that it is cut with, if any."""
Run = Callable[..., Sequence[Array]]
"""Runs a stage: `run(stage, arrays, options, wants)`, as `execute` does."""

OPS: dict[str, type[Op]] = {}

TRACED = "(traced)"
"""Among a forward's `wants`: a tracer counts on the extras that `check` describes."""


class Op:
    """Subclass as a frozen dataclass whose fields are the op's options.

    Options may be float, int, bool, str or tuple[int, ...], each also `| None`.
    """

    name: ClassVar[str]
    inputs: ClassVar[tuple[str, ...]]
    optional: ClassVar[tuple[str, ...]] = ()
    """Inputs that may be None, and last results with a gradient that may be."""
    lists: ClassVar[tuple[str, ...]] = ()
    """Inputs that are lists of arrays. Such an op has no gradient, and runs by lists.py."""
    mutates: ClassVar[tuple[str, ...]] = ()
    """Inputs that the op updates in place."""
    results: ClassVar[tuple[str, ...]]
    in_place: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """For each result, the inputs that its `out` array may be."""
    reads_indices: ClassVar[bool] = False
    """Whether the kernels can report a bad index or number (`Plan.error_flag`)."""
    recurs: ClassVar[bool] = False
    """Whether a new signature is sure to come again, so that its program is kept at once."""
    autocast: ClassVar[str | None] = None
    """The option that torch's autocast sets to its dtype."""
    row_wise: ClassVar[tuple[str, ...]] = ()
    """The inputs that may be cut, like the results, along `row_axes`. Each piece needs all of the
    other inputs. An op that lists none refuses DTensors."""
    class_wise: ClassVar[tuple[str, ...]] = ()
    """The inputs whose first axis, the classes, may be cut instead (`Pieces.over_classes`)."""

    differentiable: ClassVar[tuple[str, ...]] = ()
    """Inputs that have a gradient."""
    constants: ClassVar[tuple[str, ...]] = ()
    """Inputs that a model could learn, but that get no gradient. Asking for one raises."""
    metrics: ClassVar[tuple[str, ...]] = ()
    """Results that carry no gradient."""
    extras: ClassVar[tuple[str, ...]] = ()
    """Outputs made only for backward."""
    saves: ClassVar[tuple[str, ...]] = ()
    """The inputs, results and extras that backward reads."""
    early: ClassVar[tuple[str, ...]] = ()
    """The last extras, from which `finish` makes the gradients, once."""
    same_gradient: ClassVar[Mapping[str, str]] = {}
    """Inputs whose gradient equals another's: one array serves both if the dtypes agree."""
    addend: ClassVar[str | None] = None
    """An input that is only added to the result, and so has its gradient."""
    gathers: ClassVar[str | None] = None
    """An input to whose gradient backward adds `ds`, if a chain gives it that."""
    accumulates: ClassVar[tuple[str, ...]] = ()
    """Inputs whose gradient backward can add to an array: `onto_x`, given in place of `dx`."""
    gradient_order: ClassVar[tuple[int, ...] | None] = None
    """The memory order of the gradients (`Spec.order`)."""

    options: ClassVar[Callable[..., tuple[Any, ...]]]
    """Takes every option by name, and returns the tuple in which they travel and are looked up."""
    forward_stage: ClassVar[Stage]
    backward_stage: ClassVar[Stage]
    onto_stage: ClassVar[Stage]

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            OPS[cls.name] = cls
            cls._make_stages()
        # `dataclass` has yet to run. The function is written out, as every call goes through it.
        bases = (b for b in reversed(cls.__mro__[1:]) if "__dataclass_fields__" in vars(b))
        kinds = {n: kind for b in (*bases, cls) for n, kind in inspect.get_annotations(b).items()}
        names = "".join(f"{n}, " for n, kind in kinds.items() if "ClassVar" not in str(kind))
        cls.options = staticmethod(eval(f"lambda {names and '*, '}{names}: ({names})"))

    @classmethod
    def _make_stages(cls) -> None:
        cls.forward_stage = Stage(cls, backward=False)
        cls.backward_stage = Stage(cls, backward=True)
        cls.onto_stage = Stage(cls, backward=True, onto=True)

    @classmethod
    def variant(cls, **declarations: Any) -> Any:
        """A subclass that stays out of OPS, so that only our own code can call it."""
        op: Any = type(cls.__name__, (cls,), {})
        for name, value in declarations.items():
            setattr(op, name, value)
        op._make_stages()
        return op

    @classmethod
    def option_types(cls) -> dict[str, str]:
        fields: Any = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        return {field.name: str(field.type) for field in fields}

    @classmethod
    def with_options(cls, options: Sequence[Any]) -> Op:
        pairs = zip(cls.option_types().items(), options, strict=True)
        # The option `fixed_x` is the argument `x`, where that is a number and not an array.
        return cls(*(checks.option(n.removeprefix("fixed_"), v, kind) for (n, kind), v in pairs))

    @classmethod
    def checked(cls, **options: Any) -> Op:
        return cls.with_options(cls.options(**options))

    def inputs_with(self, t: Arrays, **others: Any) -> Arrays:
        """A call's inputs, with these arrays in place of them or beside them."""
        return Arrays(**{name: getattr(t, name) for name in self.inputs} | others)

    def check(self, t: Arrays) -> Outputs:
        """Raise TypeError or ValueError on bad input, else describe the results and extras."""
        raise NotImplementedError

    def eager_extras(self, device: Device, t: Arrays) -> Outputs:
        """Other `early` extras than `check` described, for a call that no tracer sees.

        `t` has the Views of the inputs and of those outputs.
        """
        return {}

    def forward(self, p: Plan, t: Arrays) -> None:
        """Plan the launches that fill the results and extras."""
        raise NotImplementedError

    def backward(self, p: Plan, t: Arrays) -> None:
        """Plan the launches that fill the gradients. An unused result's gradient is None."""
        raise NotImplementedError

    def forward_numpy(self, t: Arrays) -> None:
        raise NotImplementedError

    def backward_numpy(self, t: Arrays) -> None:
        raise NotImplementedError

    def row_axes(self, ndim: int) -> Sequence[int]:
        """The axes of the first `row_wise` input along which the op mixes no values."""
        return range(ndim - 1)

    def cut_with(self, name: str, shape: Sequence[int], rows: Sequence[int]) -> Cuts:
        """How an input, result or extra is cut, if the first `row_wise` input has shape `rows`."""
        whole = not self.row_wise or (name in self.inputs and name not in self.row_wise)
        axes = () if whole else self.row_axes(len(rows))
        return tuple(axis if axis in axes else None for axis in range(len(shape)))

    def on_pieces(self, t: Arrays, pieces: Pieces) -> Sequence[Array]:
        """One device's results from its inputs. An op that reduces over rows overrides this."""
        return pieces.run(self, t)

    @classmethod
    def refuse_constants(cls, wanted: Sequence[bool]) -> None:
        """`wanted` says for each input whether autograd wants its gradient."""
        for name in cls.constants:
            if wanted[cls.inputs.index(name)]:
                raise NotImplementedError(f"{cls.name}: {name} gets no gradient; detach it")

    def overwrites(self) -> tuple[str, ...]:
        """The saved inputs that the caller lets backward replace with their gradients."""
        return ()

    @classmethod
    def finish(
        cls,
        run: Run,
        early: Sequence[Array],
        grads: Sequence[Array],
        wants: Sequence[Spec | None],
        in_place: bool,
    ) -> Sequence[Array]:
        """Turn the `early` extras into the gradients, for less than `backward` costs."""
        raise NotImplementedError


class Stage:
    """One direction of an op, as a function from arrays to arrays.

    Beside its arrays and options a stage takes `wants`. Forward: the names of the inputs that
    will need gradients. Backward: a Spec or None for each differentiable input.
    """

    def __init__(self, op: type[Op], backward: bool, onto: bool = False) -> None:
        self.op, self.backward = op, backward
        self.name = op.name + "_backward" * backward + "_onto" * onto
        self.carriers = tuple(name for name in op.results if name not in op.metrics)
        if backward:
            self.mutates = tuple("onto_" + name for name in op.accumulates if onto)
            self.inputs = tuple("d" + name for name in self.carriers) + op.saves + self.mutates
            self.outputs = tuple("d" + name for name in op.differentiable)
        else:
            self.inputs, self.outputs, self.mutates = op.inputs, op.results + op.extras, op.mutates

    def as_key(self, options: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return options that a cache can compare: any that equal them mean the same.

        2.0 equals 2, but is no number of groups. Options of the usual types come back as they
        are, and others are converted or refused. The first call replaces this method with that
        test written out, since a loop would slow every repeated call.
        """

        def converted(options: tuple[Any, ...]) -> tuple[Any, ...]:
            with self.named_errors():
                return tuple(vars(self.op.with_options(options)).values())

        kinds = enumerate(self.op.option_types().values())
        usual = " and ".join(checks.is_usual(f"o[{at}]", kind) for at, kind in kinds)
        source = f"lambda o: o if {usual or True} else converted(o)"
        self.as_key = eval(source, {"converted": converted})  # type: ignore[method-assign]
        return self.as_key(options)

    @contextmanager
    def named_errors(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            error.args = (f"{self.name}: {error}",)
            raise

    def check(self, op: Op, specs: Sequence[Spec | None], wants: Any) -> list[Spec | None]:
        """Check the inputs, and any `out` arrays that follow them, and describe the outputs."""
        if self.backward:
            return list(wants)
        given = dict(zip(self.inputs, specs))
        for name, spec in given.items():
            if spec is None and name not in op.optional:
                raise TypeError(f"{name} must be an array, got None")
        found = op.check(Arrays(**self.grouped(given), needs=wants))
        made = self.outputs if wants else op.results
        outputs = [found.get(name) if name in made else None for name in self.outputs]
        for name, out, spec in zip(op.results, specs[len(given) :], outputs):
            if out is not None and spec is None:
                raise ValueError(f"out was given for {name}, which this call does not return")
            if spec is not None:
                checks.array("out", out, dtypes=(spec.dtype,), shape=spec.shape)
        return outputs

    def grouped(self, named: dict[str, Any]) -> dict[str, Any]:
        """The arrays under the op's own names, which differ only if it takes lists."""
        return named

    def names(self, arrays: Sequence[Any], wants: Any) -> Arrays:
        """Name the inputs followed by the outputs."""
        named = self.grouped(dict(zip(self.inputs + self.outputs, arrays, strict=True)))
        if not self.backward:
            return Arrays(**named, needs=wants)
        return Arrays(**dict.fromkeys(self.op.onto_stage.mutates) | named)

    def aliases(self, op: Op, wants: Any) -> Mapping[str, tuple[str, ...]]:
        """For each output, the inputs that it may be: in training, none that backward reads."""
        if not self.backward and wants:
            return {k: tuple(n for n in v if n not in op.saves) for k, v in op.in_place.items()}
        return {"d" + name: (name,) for name in op.overwrites()} if self.backward else op.in_place

"""Autograd for every op, from its declaration: eagerly, and for the registered operators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from corekernels.runtime import gradients
from corekernels.runtime.execute import program_for
from corekernels.runtime.op import Op, Run
from corekernels.runtime.views import Array, Spec

from . import _eager, _operators
from ._backend import BACKEND, name_of
from ._internals import stands_for_zeros, unwrap_if_dead


def _savable(t: Array) -> Array:
    return t.clone() if t is not None and t.is_inference() else t


class Differentiation:
    """What to keep of an op's forward, and how to turn that into gradients."""

    def __init__(self, op: type[Op]) -> None:
        self.op, self.stage = op, op.forward_stage
        position = (op.inputs + self.stage.outputs).index
        self.sources = [position(name) for name in op.differentiable]
        self.saved = [position(name) for name in op.saves]
        self.early = [position(name) for name in op.early]
        self.carriers = [op.results.index(name) for name in self.stage.carriers]
        self.function: Any = type(
            op.__name__,
            (torch.autograd.Function,),
            {"forward": staticmethod(self._forward), "backward": staticmethod(self._backward)},
        )
        # `Function.apply`'s Python only serves functorch, and no transform is active when we run.
        self._apply = super(torch.autograd.Function, self.function).apply  # type: ignore[misc]

    def needs(self, inputs: Sequence[Array]) -> tuple[str, ...]:
        found = [
            self.op.inputs[i]
            for i in self.sources
            if inputs[i] is not None and inputs[i].requires_grad
        ]
        return tuple(found)

    def _wants(self, needs: tuple[str, ...], inputs: Sequence[Array]) -> tuple[Spec | None, ...]:
        names, order = self.op.inputs, self.op.gradient_order
        found = [
            Spec(tuple((t := inputs[i]).shape), name_of(t.dtype), order)
            if names[i] in needs
            else None
            for i in self.sources
        ]
        return tuple(found)

    def apply(self, options: Any, needs: tuple[str, ...], inputs: Sequence[Array]) -> Any:
        """Run the op eagerly, and record it."""

        def run(inputs: Sequence[Array], addresses: None) -> Sequence[Array]:
            return _eager.run(self.stage, inputs, options, needs)

        inputs = [t if t is None else unwrap_if_dead(t) for t in inputs]
        return self._apply((run, options, self._wants(needs, inputs)), None, *inputs)

    def repeater(self, options: Any, inputs: Sequence[Array]) -> Callable[..., Any]:
        """`apply` for this signature alone, as a function of the addresses and then the inputs."""
        needs = self.needs(inputs)
        program = program_for(BACKEND, self.stage, inputs, options, needs).written_out().run
        return functools.partial(self._apply, (program, options, self._wants(needs, inputs)))

    def _runner(self, direct: bool) -> Run:
        """For backward."""
        return _eager.run if direct else _operators.run

    def _gradients(self, ctx: Any, incoming: Sequence[Array]) -> list[Array]:
        """One gradient or None for each input."""
        op, kept = self.op, ctx.saved_tensors
        if not op.differentiable:
            raise NotImplementedError(f"{op.name}: this op is for inference and has no backward")
        if op.constants:
            op.refuse_constants(ctx.needs_input_grad[2 * ctx.eager :])
        grads = [incoming[i] for i in self.carriers]
        grads = [
            g.new_zeros(g.shape) if g is not None and stands_for_zeros(g) else g for g in grads
        ]
        saved, early = kept[: len(self.saved)], ctx.early or kept[len(self.saved) :]
        ctx.early = ()
        # With create_graph, go through the backward operator, whose own derivative raises.
        twice = torch.is_grad_enabled()
        direct = ctx.eager and not twice and _eager.may_bypass((*grads, *saved))
        run = self._runner(direct)
        found = gradients.backward(
            run, op, ctx.options, ctx.wants, grads, saved, () if twice else early, direct
        )
        by_input: list[Array] = [None] * len(op.inputs)
        for i, gradient in zip(self.sources, found, strict=True):
            by_input[i] = gradient
        return by_input

    def _forward(self, ctx: Any, call: Any, addresses: Any, *inputs: Array) -> tuple[Array, ...]:
        run, ctx.options, ctx.wants = call
        outputs = run(inputs, addresses)
        arrays, ctx.eager = (*inputs, *outputs), True
        ctx.set_materialize_grads(False)
        kept = map(arrays.__getitem__, self.saved)
        if self.op.reads_indices:  # a state or offsets may come from inference mode
            kept = map(_savable, kept)
        ctx.save_for_backward(*kept)
        # Eager backward scales the early gradients in place and gives them away, so they must
        # not be among the saved tensors. A traced backward leaves them as they are.
        ctx.early = self.early and [arrays[i] for i in self.early]
        results = tuple(outputs[: len(self.op.results)])
        if self.op.metrics:
            ctx.mark_non_differentiable(*self._metrics(results))
        return results

    def _backward(self, ctx: Any, *incoming: Array) -> tuple[Array, ...]:
        return None, None, *self._gradients(ctx, incoming)

    def _metrics(self, outputs: Sequence[Array]) -> list[Array]:
        return [t for i, t in enumerate(outputs) if t is not None and i not in self.carriers]

    def register(self) -> None:
        """Give the op's operators their derivatives."""
        op = self.op

        def setup(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            tensors, options, planned = _operators.split(self.stage, inputs)
            outputs, needs = _operators.present(output), self.needs(tensors)
            ctx.mark_non_differentiable(
                *self._metrics(output if isinstance(output, tuple) else (output,))
            )
            if not set(needs) <= set(planned):  # a graph that was traced without these gradients
                count = len(op.results)
                outputs[count:] = _operators.run(self.stage, tensors, options, needs)[count:]
            arrays = (*tensors, *outputs)
            ctx.options, ctx.wants = options, self._wants(needs, tensors)
            ctx.eager, ctx.early = False, ()
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(*[arrays[i] for i in self.saved + self.early])

        def backward(ctx: Any, *incoming: Array) -> tuple[Array, ...]:
            return *self._gradients(ctx, incoming), *[None] * (len(op.option_types()) + 1)

        def refuse(ctx: Any, *incoming: Array) -> NoReturn:
            raise NotImplementedError(f"{op.name}: a second derivative is not supported")

        register, library = torch.library.register_autograd, _operators.LIBRARY
        if not (op.mutates or op.lists):
            register(f"corekernels::{op.name}", backward, setup_context=setup, lib=library)
        if op.differentiable:
            register(f"corekernels::{op.backward_stage.name}", refuse, lib=library)

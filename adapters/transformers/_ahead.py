"""A first step waits for the compiler, which meanwhile can make kernels that come later in it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from corekernels.adapters.torch._backend import BACKEND
from corekernels.runtime.backend import HOST
from corekernels.runtime.gradients import run_stage
from corekernels.runtime.op import Op
from corekernels.runtime.phantom import phantoms
from corekernels.runtime.views import Spec

_begun: set[Any] = set()


def is_new(key: Any) -> bool:
    """True once for each key."""
    new = key not in _begun
    _begun.add(key)
    return new


def compile_ahead(
    key: Any, plan: Callable[..., Any], tensors: Sequence[Any]
) -> contextlib.ExitStack:
    """Once for each key, start `plan` in a thread, on phantoms of the tensors.

    Closing the result waits for it. A failure is left for the real call to report.
    """
    stack = contextlib.ExitStack()
    if is_new(key):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # or Python is ending
            if (index := BACKEND.view(tensors[0])[1]) != HOST:
                views = (t if t is None else BACKEND.view(t)[0] for t in tensors)
                given = phantoms(BACKEND.device(index), views)
                stack.enter_context(ThreadPoolExecutor(1)).submit(plan, *given)
    return stack


def compile_forward(
    op: type[Op], options: tuple[Any, ...], needs: tuple[str, ...], inputs: Sequence[Any]
) -> contextlib.ExitStack:
    """The same for a call like this one."""
    stage = op.forward_stage
    return compile_ahead(
        (stage, options, needs), lambda *x: run_stage(stage, x, options, needs), inputs
    )


def compile_backward(
    op: type[Op], options: tuple[Any, ...], needs: tuple[str, ...], inputs: Sequence[Any]
) -> contextlib.ExitStack:
    """The same for the backward of a call that is about to be made."""

    def plan(*inputs: Any) -> None:
        specs = {n: x and Spec(x.shape, x.dtype) for n, x in zip(op.inputs, inputs, strict=True)}
        made = op.forward_stage.check(op.with_options(options), list(specs.values()), needs)
        outputs = phantoms(inputs[0].device, made)
        arrays = dict(zip(op.inputs + op.forward_stage.outputs, (*inputs, *outputs), strict=True))
        wants = tuple(specs[name] if name in needs else None for name in op.differentiable)
        run_stage(op.backward_stage, [arrays[n] for n in op.results + op.saves], options, wants)

    dtypes = (t if t is None else t.dtype for t in inputs)
    return compile_ahead((op, options, needs, *dtypes), plan, inputs)

"""The tools with which a part finds out what a module's forward computes.

A probe runs that forward on a `Spy`, with small arrays and stand-ins for the submodules. Three
things together make it safe. The result must equal ours. The forward may use only the operators
that the form needs, so no clamp or dropout can hide from the trial's values. And each attribute
that it reads becomes a setting, which must still hold at every later call.
"""

from __future__ import annotations

import contextlib
import copy
import gc
import inspect
import math
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from corekernels.adapters.torch._internals import TorchDispatchMode, children_of

from ._binding import Fusion
from ._watch import MISSING, Forward, Settings, Unrecognised, changed, originals

_VIEWS = {"view", "_unsafe_view", "transpose", "t", "permute", "expand", "slice", "split", "clone"}
_VIEWS |= {"unsqueeze", "squeeze", "alias", "detach", "split_with_sizes", "_to_copy", "lift_fresh"}
_VALUES = (type(None), bool, int, float, str, torch.dtype, tuple)


def numbers(*shape: int) -> Tensor:
    """Irregular values that leave the random generator alone."""
    values = np.sin(np.arange(1.0, math.prod(shape) + 1) ** 2)
    return torch.from_numpy(values.astype(np.float32).reshape(shape))


@contextlib.contextmanager
def trial() -> Iterator[None]:
    """Whatever the caller has set, run on the CPU in float32. A failure leaves the module."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        plain = torch.autocast("cpu", enabled=False)
        with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"), plain:
            yield
    except Unrecognised:
        raise
    except Exception as error:
        found = "gives another result" if type(error) is AssertionError else f"raised {error!r}"
        raise Unrecognised(f"its forward is not one we know: a trial {found}") from error
    finally:
        torch.set_default_dtype(dtype)


@contextlib.contextmanager
def leaving_no_cycles() -> Iterator[None]:
    """Those of spies and of failed trials would keep a model's weights alive.

    They all stay in the youngest generation, which takes no time to collect.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)
        if enabled:
            gc.enable()


def require_same(ours: Any, stock: Any, tolerance: float = 2e-5) -> None:
    torch.testing.assert_close(ours, stock, rtol=tolerance, atol=tolerance)


def passes(probe: Callable[..., Any], *args: Any) -> bool:
    try:
        with trial():
            probe(*args)
    except Unrecognised:
        return False
    return True


def first_form(forms: Collection[Any], probe: Callable[[Any], Any]) -> Any:
    for form in forms:
        if passes(probe, form):
            return form
    raise Unrecognised("its forward is not one we know: a trial gives another result")


class Operators(TorchDispatchMode):
    """Lists the operators that run, as (name, arguments, result)."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[str, Any, Any]] = []
        self._paused = False

    def __torch_dispatch__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Unrecognised("its forward draws random numbers")
        result = func(*args, **kwargs or {})
        if not self._paused:
            self.calls.append((func.overloadpacket.__name__, (*args, *(kwargs or ())), result))
        return result

    def unseen(self, function: Forward) -> Forward:
        """A stand-in, whose own operators are not listed."""

        def run(*args: Any, **kwargs: Any) -> Any:
            paused, self._paused = self._paused, True
            try:
                return function(*args, **kwargs)
            finally:
                self._paused = paused

        return run

    def others(self, *allowed: str) -> set[str]:
        return {name for name, _, _ in self.calls} - _VIEWS - set(allowed)

    def require_only(self, *allowed: str) -> None:
        if others := self.others(*allowed):
            raise Unrecognised(
                f"its forward is not one we know: it uses {', '.join(sorted(others))}"
            )


class Probe:
    """Runs a class's forward for one module, and remembers what that has read."""

    def __init__(self, module: Any, kind: Any, skip: frozenset[str], fp8: bool) -> None:
        self.module, self.kind, self.skip, self.fp8 = module, kind, skip, fp8
        self.bare: Forward = inspect.unwrap(kind.forward)
        self.reads: dict[tuple[str, ...], Any] = {}
        self.methods: set[str] = set()
        self.tensors: dict[str, Tensor] = {}
        self.replaced: dict[str, Any] = {"training": True}
        """In every spy."""

    def spy(self, **replaced: Any) -> Any:
        """A name such as `config__x` replaces an attribute of the config."""
        return Spy(self, self.module, (), self.replaced | replaced)

    def settings(self, *followed: str) -> Settings:
        """All that was read, but for the attributes that our forward reads too."""
        return tuple(item for item in self.reads.items() if item[0][0] not in followed)

    def floats(self) -> list[str]:
        return [
            path[0] for path, value in self.reads.items() if type(value) is float and len(path) == 1
        ]

    def fusion(
        self, part: str, ours: Forward, detail: Any, watch: Any = (), settings: Settings = ()
    ) -> Fusion:
        methods = tuple(sorted(self.methods))
        watch += tuple((type(self.module), *item[1:]) for item in originals(self.kind, *methods))
        if name := changed(watch):
            raise Unrecognised(f"something else has replaced {name}")
        given = self.skip, self.fp8
        return Fusion(part, self.kind.forward, ours, watch, methods, settings, detail, *given)


class Spy:
    """Stands in for a module or its config. Tensors are `numbers`, and submodules must be given."""

    def __init__(self, probe: Probe, target: Any, path: tuple[str, ...], replaced: Any) -> None:
        vars(self)["_spying"] = probe, target, path, replaced

    def __setattr__(self, name: str, value: Any) -> None:
        raise Unrecognised(f"its forward sets {name}")

    def __getattr__(self, name: str) -> Any:
        probe, target, path, replaced = self._spying
        path = (*path, name)
        if (key := "__".join(path)) in replaced:
            return replaced[key]
        value: Any = getattr(target, name, MISSING)
        if name == "get_text_config":
            return lambda **_: self if value() is target else self.text_config
        if isinstance(value, types.MethodType) and target is probe.module:
            probe.methods.add(name)
            return types.MethodType(getattr(probe.kind, name), self)
        if isinstance(value, PreTrainedConfig):
            return Spy(probe, value, path, replaced)
        if isinstance(value, Tensor):
            if name not in probe.tensors:
                probe.tensors[name] = numbers(*value.shape)
            return probe.tensors[name]
        if value is not MISSING and not isinstance(value, (*_VALUES, list, dict)):
            what = "calls" if isinstance(value, nn.Module) else "reads"
            raise Unrecognised(f"its forward is not one we know: it {what} {name}")
        probe.reads[path] = value if value is MISSING else copy.deepcopy(value)
        if value is MISSING:
            raise AttributeError(name)
        if isinstance(value, dict):
            return types.MappingProxyType(value)
        return tuple(value) if isinstance(value, list) else value


class Submodules:
    """Stand-ins for all submodules, which treat each token alone, and a list of their calls."""

    def __init__(self, module: Any, operators: Operators) -> None:
        self.calls: list[tuple[str, Tensor, Tensor]] = []
        children = enumerate(children_of(module).items(), 1)
        self.stand_ins = {n: operators.unseen(self._stand_in(n, c, at)) for at, (n, c) in children}

    def _stand_in(self, name: str, child: Any, at: int) -> Forward:
        def run(x: Tensor) -> Tensor:
            width = getattr(child, "out_features", None)
            weights = numbers(x.shape[-1]) * x.shape[-1] ** -0.5
            mixed = x if width is None else (x * weights).sum(-1, True) * numbers(width)
            self.calls.append((name, x, y := (mixed + at).sin()))
            return y

        return run

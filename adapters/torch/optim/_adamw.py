"""`torch.optim.AdamW`, with its step made by `corekernels.adamw`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from corekernels.ops.optimizers.adamw import clipping
from corekernels.runtime import checks

from .._deferred import OPTIMIZERS
from .._internals import never_compiled
from ._step import MOMENTS, OWN, State, Step, moved, option

_SHARED = ("max_grad_norm", "seed")  # by all groups


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW` in a few launches, with clipping and stochastic rounding.

    It takes torch's arguments, and its `state_dict` loads into torch's and back. `foreach`,
    `fused` and `capturable` are kept for that and change nothing here: every step is fused, and
    can be captured. `differentiable=True` is refused. A refused step changes nothing.

    Args:
        max_grad_norm: Step as if `clip_grad_norm_` had been called on the parameters of all
            groups, with DTensors counted whole. The gradients themselves stay as they are.
        stochastic_rounding: Round bfloat16 weights and second moments up or down at random and
            without bias, so that changes too small for the dtype still add up. Groups may differ.
        seed: Decides that rounding. Ranks that hold copies of a weight need the same one.
        defer_gradients: Let a patched model's experts leave their weights' gradients as products
            that the step works out as it applies them. Whatever reads such a `grad` first gets its
            value, and the results keep their bits. It does nothing with `max_grad_norm`.

    Attributes:
        grad_norm: With `max_grad_norm`, the last step's norm before clipping, as a tensor.
    """

    _step_supports_amp_scaling = True  # GradScaler then sets grad_scale and found_inf
    grad_norm: Tensor | None = None

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: tuple[Any, Any] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        stochastic_rounding: bool = False,
        seed: int = 0,
        defer_gradients: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
        )
        self._counts: dict[torch.device, Tensor] = {}
        """The steps taken, for each parameter. A state's `step` is a view of its own."""
        given = zip(OWN, (max_grad_norm, seed, stochastic_rounding, defer_gradients), strict=True)
        own = {name: value for name, value in given if value is not OWN[name]}
        self.defaults.update(own)
        for group in self.param_groups:
            group.update(own | group)
        self._check_groups()
        self._ask_to_defer()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        later = hasattr(self, "_counts")  # than __init__, which sees to all groups at once
        if later and isinstance(param_group, dict):
            for name in self.param_groups[0].keys() & _SHARED:  # it may be a checkpoint's
                param_group.setdefault(name, self.param_groups[0][name])
        super().add_param_group(param_group)
        if later:
            self._ask_to_defer()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickle, or finish `load_state_dict`. Options that torch's dict lacks stay as set."""
        before = vars(self).get("param_groups", state["param_groups"])
        for group, old in zip(state["param_groups"], before, strict=True):
            group.update({name: old[name] for name in OWN if name in old} | group)
        super().__setstate__(state)
        self._counts = {}
        self._ask_to_defer()
        for device in {param.device for param in self._params() if self.state.get(param)}:
            self._count(device)

    def _params(self) -> Iterator[Tensor]:
        return (param for group in self.param_groups for param in group["params"])

    def _ask_to_defer(self) -> None:
        for group in self.param_groups:
            wanted = option(group, "defer_gradients") and option(group, "max_grad_norm") is None
            for key in map(id, group["params"]):
                if wanted:
                    OPTIMIZERS[key] = self
                elif OPTIMIZERS.get(key) is self:
                    del OPTIMIZERS[key]

    def _check_groups(self) -> None:
        first = self.param_groups[0]
        try:
            clipping(option(first, "max_grad_norm"))
            checks.option("seed", option(first, "seed"), "int")
            for group in self.param_groups:
                for name in ("stochastic_rounding", "defer_gradients"):
                    checks.option(name, option(group, name), "bool")
                if group["differentiable"]:
                    raise ValueError("differentiable must be False, as the step has no gradient")
                for name in _SHARED:
                    if option(group, name) != option(first, name):
                        found = f"{option(first, name)} and {option(group, name)}"
                        raise ValueError(f"{name} must be the same in all groups, got {found}")
        except (TypeError, ValueError) as error:
            raise type(error)(f"AdamW: {error}") from None

    def _count(self, device: torch.device) -> None:
        """Gather into one array the states' counts, which may have been loaded, moved or reset."""
        states = [self.state.get(p) if p.device == device else None for p in self._params()]
        steps = [state.get("step", 0) if state else 0 for state in states]
        zero = torch.zeros((), dtype=torch.float32, device=device)
        self._counts[device] = counts = torch.stack(
            [
                moved(step, device).float().reshape(())
                if isinstance(step, Tensor)
                else (zero + step if step else zero)
                for step in steps
            ]
        )
        for state, count in zip(states, counts.unbind(), strict=True):
            if state:
                state["step"] = count

    def _gather(self, made: list[Tensor]) -> list[Step]:
        """Each device's tensors. Parameters that get their first state are added to `made`."""
        groups, params, owners = self.param_groups, [], []
        for at, group in enumerate(groups):
            params += group["params"]
            owners += [at] * len(group["params"])
        grads, devices = [param.grad for param in params], [param.device for param in params]
        live = [place for place, grad in enumerate(grads) if grad is not None]
        states: list[Any] = list(map(self.state.get, params))
        for place in [place for place in live if not states[place]]:
            made.append(params[place])
            states[place] = self._start(params[place], groups[owners[place]]["amsgrad"])
        if len(live) == len(params) and len(set(devices)) == 1:
            return [Step(groups, params, grads, states, live, owners)]
        steps = []
        for device in dict.fromkeys(devices[place] for place in live):
            own = [place for place in live if devices[place] == device]
            lists: Any = [
                [each[place] for place in own] for each in (params, grads, states, owners)
            ]
            steps.append(Step(groups, lists[0], lists[1], lists[2], own, lists[3]))
        return steps

    def _start(self, param: Tensor, amsgrad: bool) -> State:
        moments = {name: torch.zeros_like(param) for name in MOMENTS[: 2 + bool(amsgrad)]}
        self.state[param].update(step=0, **moments)
        return self.state[param]

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return what `closure` does."""
        self._check_groups()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        made: list[Tensor] = []
        try:
            with torch.no_grad():
                self._update(self._gather(made))
        except (TypeError, ValueError):  # a state must not outlive the mistake that it copied
            for param in made:
                self.state.pop(param, None)
            raise
        return loss

    def _update(self, steps: list[Step]) -> None:
        scale, skip = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        for step in steps:
            if not step.counted_in(self._counts.get(step.device)):
                self._count(step.device)
        squares: Any = None
        clips = option(self.param_groups[0], "max_grad_norm") is not None
        if clips and (len(steps) > 1 or any(step.wrappers for step in steps)):
            squares = sum(moved(step.squared_norm(scale), steps[0].device) for step in steps)
        for step in steps[1:]:  # a skipped step checks it, before another device's is taken
            always = torch.ones((), dtype=torch.float32, device=step.device)
            step.run(self._counts[step.device], scale, always, squares)
        norms = [step.run(self._counts[step.device], scale, skip, squares) for step in steps]
        self.grad_norm = norms[0] if norms else None

"""One device's part of a step: its tensors, gathered into the lists that the op takes.

This runs over every parameter at every step, so it works a list at a time.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from corekernels.ops.moe.backward import Operands
from corekernels.ops.moe.deferred import DeferredAdamW
from corekernels.ops.optimizers.adamw import AdamW, clipping
from corekernels.ops.optimizers.gradient_norm import _squared_norm
from corekernels.ops.optimizers.settings import COLUMNS, _adamw_settings
from corekernels.runtime.lists import call_with_lists
from corekernels.runtime.views import VECTOR_BYTES

from .._deferred import DeferredGradient, held_by, is_capturing, value_of
from .._dispatch import is_dtensor
from .._eager import may_bypass

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
OWN = {"max_grad_norm": None, "seed": 0, "stochastic_rounding": False, "defer_gradients": False}
"""The options that torch lacks. A group holds only those that were set, so that without any its
keys are torch's, as `torch.distributed.checkpoint` needs of a checkpoint."""
_UNUSED = {
    "lr": 0.0,
    "rate1": 1.0,
    "rate2": 1.0,
    "eps": 0.0,
    "weight_decay": 0.0,
    "maximize": False,
    "step": 1,
}
"""The op's own hyperparameters and step, in place of which it gets arrays."""
_ROUNDING = 1e-12  # LinearLR can end a little under 0
_DTYPES = {torch.float32, torch.bfloat16, torch.float16}

Group = Mapping[str, Any]
State = dict[str, Any]


def option(group: Group, name: str) -> Any:
    return group.get(name, OWN[name])


def moved(value: Any, device: torch.device) -> Any:
    """A tensor on `device`. The host waits only if that is the CPU."""
    return value.to(device, non_blocking=device.type != "cpu") if torch.is_tensor(value) else value


def _plain(name: str, tensor: Any, param: Tensor) -> Tensor:
    """The real tensor in this process that holds the values."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"AdamW: {name} must be a tensor, got {type(tensor).__name__}")
    if is_dtensor(param):
        from ._shards import local  # torch.distributed is slow to import, and some builds lack it

        tensor = local(name, tensor, param, is_gradient=name == "grad")
    if tensor.dtype == torch.complex64:
        tensor = torch.view_as_real(tensor.resolve_conj() if name == "grad" else tensor)
    if tensor.dtype not in _DTYPES:
        raise TypeError(
            f"AdamW: {name} must be float32, float16, bfloat16 or complex64, got {tensor.dtype}"
        )
    return tensor


def _is_like(tensor: Tensor, of: Operands) -> bool:
    """Whether it is laid out as their product would be."""
    same = (tensor.shape, tensor.dtype, tensor.device) == (of.shape, of.left.dtype, of.left.device)
    return same and tensor.is_contiguous() and not tensor.data_ptr() % VECTOR_BYTES


class Step:
    """The parameters on one device that have gradients, from all groups.

    Args:
        places: Each one's index among all of the optimizer's parameters.
        owners: Each one's group.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        params: list[Tensor],
        grads: list[Any],
        states: list[State],
        places: Sequence[int],
        owners: Sequence[int],
    ) -> None:
        self.groups, self.params, self.states = groups, params, states
        self.places, self.owners, self.device = tuple(places), tuple(owners), params[0].device
        self.amsgrad = tuple(at for at, group in enumerate(groups) if group["amsgrad"])
        ams = [at for at, owner in enumerate(owners) if owner in self.amsgrad]
        try:
            means, squares = [s["exp_avg"] for s in states], [s["exp_avg_sq"] for s in states]
            maxima = [states[at]["max_exp_avg_sq"] for at in ams]
        except KeyError as error:
            raise ValueError(f"AdamW: a parameter's state must hold {error}") from None
        self.lists = [params, grads, means, squares, maxima]
        self.wrappers: list[Tensor] = []
        """The DTensors that are written, whose versions aren't their local tensors'."""
        if {*map(type, params)} != {torch.nn.Parameter} or {p.dtype for p in params} - _DTYPES:
            self.wrappers = [t for t in params + means + squares + maxima if is_dtensor(t)]
            whose = (*[params] * 4, [params[at] for at in ams])
            named = zip(("a parameter", "grad", *MOMENTS), self.lists, whose, strict=True)
            self.lists = [
                [_plain(name, *pair) for pair in zip(tensors, own, strict=True)]
                for name, tensors, own in named
            ]

    def counted_in(self, counts: Tensor | None) -> bool:
        """Whether each state's `step` is still a view of its place in `counts`."""
        if counts is None or self.places[-1] >= len(counts):
            return False
        first = counts.data_ptr()
        try:
            found = [state["step"].data_ptr() for state in self.states]
        except (AttributeError, KeyError):  # a plain number, or a new state
            return False
        return found == [first + 4 * place for place in self.places]

    def squared_norm(self, scale: Tensor | None) -> Tensor:
        """Of the whole gradients, of which a rank may have only shards."""
        grads, scale = list(map(value_of, self.lists[1])), moved(scale, self.device)
        if not self.wrappers:
            return _squared_norm(grads, scale)
        from ._shards import whole_squares

        return whole_squares(self.params, grads, scale)

    def _settings(self) -> Tensor:
        """The table of the groups' hyperparameters. A tensor on a GPU is read there.

        The kernel checks every row, so a group without gradients gets valid ones too.
        """
        table = torch.ones(len(self.groups), len(COLUMNS), dtype=torch.float32, device=self.device)
        for at in dict.fromkeys(self.owners):
            try:
                _fill(table[at], self.groups[at])
            except (TypeError, ValueError) as error:
                cause = str(error).removeprefix("_adamw_settings: ")
                raise type(error)(f"AdamW: in parameter group {at}, {cause}") from None
        return table

    def _deferred(self, *more: Tensor | None) -> dict[int, Operands]:
        """The gradients that the update can work out itself. The others get their values."""
        weights, grads, *moments, maxima = self.lists
        if DeferredGradient not in map(type, grads):
            return {}
        others = [grad for grad in grads if type(grad) is not DeferredGradient]
        plain = may_bypass([*weights, *others, *moments[0], *moments[1], *maxima, *more])
        plain &= option(self.groups[0], "max_grad_norm") is None and not is_capturing(weights[0])
        found = {}
        for at, of in enumerate(map(held_by, grads)):
            fits = plain and isinstance(of, Operands) and self.owners[at] not in self.amsgrad
            if fits and all(_is_like(each[at], of) for each in (weights, *moments)):
                found[at] = of
            else:
                grads[at] = value_of(grads[at])
        return found

    def run(
        self, counts: Tensor, scale: Tensor | None, skip: Tensor | None, squares: Tensor | None
    ) -> Tensor | None:
        """Update the weights, unless `skip`, and return the gradients' norm if it clips."""
        lists: list[Any]
        groups, (*lists, maxima) = self.groups, self.lists
        scale, skip, squares = (moved(each, self.device) for each in (scale, skip, squares))
        op, owners, places, deferred = AdamW, self.owners, self.places, self._deferred(scale, skip)
        if deferred:
            order = [*(at for at in range(len(places)) if at not in deferred), *deferred]
            owners, places, *lists = (
                tuple(x[at] for at in order) for x in (owners, places, *lists)
            )
            op, lists[1] = DeferredAdamW, lists[1][: -len(deferred)]
        arrays = (*lists, maxima or None, counts, None, scale, skip, self._settings(), squares)
        stochastic = tuple(at for at, g in enumerate(groups) if option(g, "stochastic_rounding"))
        options = AdamW.options(
            **_UNUSED,
            **clipping(option(groups[0], "max_grad_norm")),
            seed=option(groups[0], "seed"),
            amsgrad=self.amsgrad,
            stochastic=stochastic,
            groups=owners,
            places=places,
        )
        norm = call_with_lists(op, (*arrays, *zip(*deferred.values())), options)[0]
        if self.wrappers:
            torch.autograd.graph.increment_version(self.wrappers)
        return norm


def _fill(row: Tensor, group: Group) -> None:
    beta1, beta2 = group["betas"]
    values, on_gpu = [group["lr"], beta1, beta2, group["eps"], group["weight_decay"]], {}
    for column, value in enumerate(values):
        if isinstance(value, Tensor):
            if value.numel() != 1:
                name = COLUMNS[column].removeprefix("1 - ")
                raise ValueError(f"{name} must have one element, got shape {tuple(value.shape)}")
            if not value.is_cpu:
                on_gpu[column] = 1 - value if COLUMNS[column].startswith("1 - ") else value
            values[column] = value.item() if value.is_cpu else 0.0
    lr, beta1, beta2, eps, weight_decay = values
    if isinstance(lr, float) and -_ROUNDING < lr < 0:
        lr = 0.0
    _adamw_settings(row, lr, (beta1, beta2), eps, weight_decay, group["maximize"])
    for column, value in on_gpu.items():
        row[column].copy_(value.reshape(()))

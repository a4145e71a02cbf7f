"""A group's hyperparameters, as a row of the table that AdamW's kernels read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from corekernels.ops.shared.host import Floats
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Array, View

from .host import value_or

_kernel = kernels(__file__, "adamw.cu")

COLUMNS = ("lr", "1 - beta1", "1 - beta2", "eps", "weight_decay", "sign")


@dataclass(frozen=True)
class Hyperparameters(Op):
    lr: float
    rate1: float
    rate2: float
    """1 - beta, which float32 holds far better than beta."""
    eps: float
    weight_decay: float
    maximize: bool

    def check_hyperparameters(self) -> None:
        for name in ("lr", "eps", "weight_decay"):
            checks.number(name, getattr(self, name), least=0)
        for at, rate in enumerate((self.rate1, self.rate2)):
            if not 0 < rate <= 1:
                raise ValueError(f"betas[{at}] must be at least 0 and below 1, got {1 - rate:.9g}")

    def fill(self, p: Plan, row: View, lr: View | None) -> None:
        p.launch(
            _kernel("adamw_settings"),
            1,
            32,
            row=row,
            lr_array=lr,
            lr=self.lr,
            rate1=self.rate1,
            rate2=self.rate2,
            eps=self.eps,
            weight_decay=self.weight_decay,
            sign=-1.0 if self.maximize else 1.0,
        )

    def row(self, lr: Floats | None) -> Floats:
        rest = (self.rate1, self.rate2, self.eps, self.weight_decay, 1 - 2 * self.maximize)
        return np.array((value_or(lr, self.lr), *rest), np.float32)


@dataclass(frozen=True)
class AdamWSettings(Hyperparameters):
    """Writes one group's row, so that one call of AdamW can serve groups that differ."""

    name = "_adamw_settings"
    inputs = ("row",)
    mutates = ("row",)
    results = ()

    def check(self, t: Arrays) -> Outputs:
        checks.array("row", t.row, dtypes=("float32",), shape=(len(COLUMNS),))
        self.check_hyperparameters()
        return {}

    def forward(self, p: Plan, t: Arrays) -> None:
        self.fill(p, t.row, None)

    def forward_numpy(self, t: Arrays) -> None:
        t.row[...] = self.row(None)


def rates(betas: Any) -> dict[str, float]:
    if not isinstance(betas, (tuple, list)) or len(betas) != 2:
        raise TypeError(f"betas must be two numbers, got {betas!r}")
    first, second = (checks.option(f"betas[{at}]", beta, "float") for at, beta in enumerate(betas))
    return {"rate1": 1 - first, "rate2": 1 - second}


def _adamw_settings(
    row: Array,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    maximize: bool,
) -> None:
    options = AdamWSettings.options(
        lr=lr, **rates(betas), eps=eps, weight_decay=weight_decay, maximize=maximize
    )
    call(AdamWSettings, (row,), options)

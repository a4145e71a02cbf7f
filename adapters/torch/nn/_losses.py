"""Losses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

import corekernels as ck

from ._base import OpModule

__all__ = [
    "CrossEntropyLoss",
    "FusedLinearCrossEntropyLoss",
    "FusedLinearJSDLoss",
    "JSDLoss",
    "KLDivLoss",
    "TVDLoss",
]


class CrossEntropyLoss(OpModule):
    """`cross_entropy` as a module. It takes that function's options; `class_weight` is a buffer."""

    def __init__(self, *, class_weight: Tensor | None = None, **options: Any) -> None:
        super().__init__(ck.cross_entropy, **options)
        self.register_buffer("class_weight", class_weight)

    def forward(self, logits: Tensor, target: Tensor, **options: Any) -> Any:
        """Options given here, such as a step's `divisor`, replace the module's."""
        options = {"class_weight": self.class_weight, **self.options, **options}
        return ck.cross_entropy(logits, target, **options)


class FusedLinearCrossEntropyLoss(OpModule):
    """`fused_linear_cross_entropy` as a module. The head stays the caller's, so it can be tied."""

    def __init__(self, *, class_weight: Tensor | None = None, **options: Any) -> None:
        super().__init__(ck.fused_linear_cross_entropy, **options)
        self.register_buffer("class_weight", class_weight)

    def forward(
        self, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, **options: Any
    ) -> Any:
        """Options given here, such as a step's `divisor`, replace the module's."""
        options = {"class_weight": self.class_weight, **self.options, **options}
        return ck.fused_linear_cross_entropy(x, weight, target, bias, **options)


class _DivergenceLoss(OpModule):
    function: Callable[..., Tensor]

    def __init__(self, **options: Any) -> None:
        super().__init__(self.function, **options)

    def forward(
        self, x: Tensor, target: Tensor, labels: Tensor | None = None, **options: Any
    ) -> Tensor:
        """Options given here, such as a step's `divisor`, replace the module's."""
        return self.function(x, target, labels, **{**self.options, **options})


class KLDivLoss(_DivergenceLoss):
    """`kl_div` as a module. It takes that function's options."""

    function = staticmethod(ck.kl_div)


class JSDLoss(_DivergenceLoss):
    """`jsd` as a module. It takes that function's options."""

    function = staticmethod(ck.jsd)


class TVDLoss(_DivergenceLoss):
    """`tvd` as a module. It takes that function's options."""

    function = staticmethod(ck.tvd)


class FusedLinearJSDLoss(OpModule):
    """`fused_linear_jsd` as a module. Both heads stay the caller's."""

    def __init__(self, **options: Any) -> None:
        super().__init__(ck.fused_linear_jsd, **options)

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        teacher_x: Tensor,
        teacher_weight: Tensor,
        labels: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """Options given here, such as a step's `divisor`, replace the module's."""
        heads = (x, weight, teacher_x, teacher_weight)
        return ck.fused_linear_jsd(*heads, labels, **{**self.options, **options})

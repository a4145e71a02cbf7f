"""Losses."""

from __future__ import annotations

from typing import Any

from torch import Tensor

import corekernels as ck

from ._base import OpModule

__all__ = ["CrossEntropyLoss", "FusedLinearCrossEntropyLoss"]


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

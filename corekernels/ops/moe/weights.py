"""How models store their experts. The methods take Views and NumPy arrays alike."""

from __future__ import annotations

from typing import Any, NamedTuple

from corekernels.runtime.views import View


def _swapped(w: Any) -> Any:
    return w.permute(0, 2, 1) if isinstance(w, View) else w.swapaxes(1, 2)


class Layout(NamedTuple):
    fused: bool
    """Whether `w_gate` and `gate_bias` hold the up projection too."""
    interleaved: bool
    transposed: bool
    fp8: bool

    @property
    def paired(self) -> bool:
        """Whether the first product can apply the activation, to a tile's two halves."""
        return not (self.transposed or self.fp8)

    def plain(self, w: Any) -> Any:
        """A weight as (experts, out_features, in_features)."""
        return _swapped(w) if self.transposed else w

    def split(self, both: Any) -> tuple[Any, Any]:
        """The gate and up parts of the second axis."""
        half = both.shape[1] // 2
        return (
            (both[:, ::2], both[:, 1::2]) if self.interleaved else (both[:, :half], both[:, half:])
        )

    def pair(self, gate: Any, up: Any) -> tuple[Any, Any]:
        """Plain gate and up weights, or biases, from the op's two arrays for them."""
        if gate is None or not self.fused:
            return gate, up
        return self.split(self.plain(gate) if gate.ndim == 3 else gate)

    def kept(self, projected: View, inner: int) -> tuple[View, View]:
        """The gate and up projections within the rows that forward keeps."""
        if not self.paired:
            return self.split(projected[:, : 2 * inner])
        half = projected.shape[1] // 2
        return projected[:, :inner], projected[:, half : half + inner]

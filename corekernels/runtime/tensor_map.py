"""The kernel argument through which Hopper's copy engine (TMA) reads an array."""

from __future__ import annotations

from dataclasses import dataclass

from .views import VECTOR_BYTES, View

MAP_BYTES, MAP_ALIGNMENT = 128, 64
ROW_BYTES = 128
"""The width of a box, which is also the period of the swizzle that it lands in."""


@dataclass(frozen=True)
class TensorMap:
    """An array that a kernel reads in boxes, with `load_box` of cuda/ptx/hopper.cuh.

    `box` has a size up to 256 for each axis; the last must come to ROW_BYTES.
    """

    view: View
    box: tuple[int, ...]

    def __post_init__(self) -> None:
        whole_rows = self.box[-1] * self.view.itemsize == ROW_BYTES
        sized = len(self.box) == self.view.ndim and all(0 < n <= 256 for n in self.box)
        if not (self.fits(self.view) and whole_rows and sized):
            raise RuntimeError(f"can't read {self.view} in boxes of {self.box}")

    @staticmethod
    def fits(view: View) -> bool:
        """Whether the hardware can address it: aligned rows, positive strides, not empty."""
        axes = zip(view.shape, view.strides, strict=True)
        in_range = all(n == 1 or (0 < n < 2**31 and 0 < s * view.itemsize < 2**40) for n, s in axes)
        return 2 <= view.ndim <= 5 and view.aligned and in_range

    @property
    def byte_strides(self) -> list[int]:
        """Of all axes but the last. One of size 1 gets a stride that the driver accepts."""
        axes = zip(self.view.shape[:-1], self.view.strides)
        return [s * self.view.itemsize if n > 1 else VECTOR_BYTES for n, s in axes]

"""A plan: the allocations, launches and products of one call, worked out once per signature."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .index_errors import ErrorFlags
from .source import Arguments, Kernel, Variant, declare
from .tensor_map import TensorMap
from .views import Spec, View

MAX_GRID = 2**31 - 1
WORKSPACE_BYTES = 32 << 20
"""For cuBLAS: what NVIDIA recommends on Hopper."""

Launcher = Callable[[int, bytes, int], None]
"""Launches, given the number of blocks, the packed arguments and a stream."""
Multiplier = Callable[[Sequence[int], int, int, bool], None]
"""Runs a product, given the call's addresses, a workspace, a stream and `Backend.allows_tf32`."""
Binder = Callable[[int, bytes, int], Callable[[], int]]
"""Takes what a Launcher does. Its result launches and gives 0, or does nothing and gives a status,
as it will in a thread where the device is not current."""


@dataclass(frozen=True)
class Launch:
    variant: Variant
    arguments: Arguments
    blocks: int
    threads: int
    shared: int
    cluster: int
    overlap: bool
    """Whether it may start while the kernel before it ends (programmatic dependent launch)."""

    def views(self) -> list[View]:
        """Those that it only reads are not writable."""
        return [*(each.view.read_only() for each in self.arguments.maps), *self.arguments.arrays]


@dataclass(frozen=True)
class Product:
    """out = alpha * a @ b + beta * out, summed in float32. `out` is float32 or has a's dtype.

    Each operand has stride 1 along one axis, and `out` along its last.
    """

    a: View
    b: View
    out: View
    alpha: float
    beta: float
    tf32: bool
    """Whether float32 operands are rounded to TF32 when the caller's library is set to that."""

    def views(self) -> list[View]:
        return [self.a.read_only(), self.b.read_only(), self.out]


class Device(ABC):
    """Something that runs kernels: a GPU, or in the tests an emulator."""

    arch: int
    """The compute capability: 90 for Hopper."""
    multiprocessors: int
    max_shared: int
    """Bytes of shared memory that a block can have."""
    bandwidth: float = 4e12
    """The memory's peak, in bytes a second."""
    errors: ErrorFlags

    @property
    def max_cluster(self) -> int:
        return 16 if self.arch // 10 in (9, 10) else 1

    @abstractmethod
    def resident_blocks(self, launch: Launch) -> int:
        """How many blocks of a launch the device can hold at once."""

    @abstractmethod
    def launcher(self, launch: Launch) -> Launcher:
        """Compile, and return the function that makes such launches."""

    @abstractmethod
    def multiplier(self, product: Product) -> Multiplier: ...

    def has_compiled(self, variant: Variant) -> bool:
        """Whether `resident_blocks` can answer at once."""
        return True

    def compile_together(self, launches: Sequence[Launch]) -> None:  # noqa: B027
        """Save time by compiling these at once. Any failure is left for `launcher` to report."""

    def map_encoder(self, tensor_map: TensorMap) -> Callable[[int], bytes]:
        """Return the function that encodes a tensor map for the address of its first element."""
        raise NotImplementedError

    def binder(self, launch: Launch) -> Binder | None:
        """A way to make this launch without `enter`, if there is one."""
        return None

    def enter(self) -> bool:
        """Make this the thread's current device, and say whether `leave` must undo that."""
        return False

    def leave(self) -> None:  # noqa: B027
        pass

    def capturing(self, stream: int) -> bool:
        return False


class Plan:
    """Records what an op does on a device. Nothing runs until all of it has compiled."""

    def __init__(self, device: Device, op_name: str, slots: int, may_guess: bool = False) -> None:
        """Buffers below `slots` are inputs and outputs. Slot `slots` is the op's error flag.

        With `may_guess`, no persistent grid waits for its kernel to compile. A plan that has
        `guessed` only says which kernels are needed.
        """
        self.device, self._may_guess, self.guessed = device, may_guess, False
        self.scratch: list[Spec] = []
        self.steps: list[Launch | Product] = []
        self._op_name, self._slots = op_name, slots
        self._joined: dict[tuple[Any, ...], list[Any]] = {}

    def record(self, method: Callable[[Plan, Any], None], arrays: Any) -> None:
        """Plan an op's `forward` or `backward`."""
        method(self, arrays)
        for (first, launch, *key), parts in self._joined.items():
            later, self.steps = (self.steps, []) if first else ([], self.steps)
            launch(self, parts, *key)
            self.steps += later

    def join(self, launch: Callable[..., None], part: Any, *key: Any, first: bool = False) -> None:
        """Hand a part to `launch(plan, parts, *key)`, which serves all ops of a chain at once.

        Its steps go before all others if `first`, and may then read only inputs. Otherwise they go
        last, so nothing may change what they read, or read what they write.
        """
        self._joined.setdefault((first, launch, *key), []).append(part)

    def empty(self, shape: Sequence[int], dtype: str) -> View:
        """Uninitialised scratch that lives for the call, from the caller's allocator."""
        spec = Spec(tuple(shape), dtype)
        self.scratch.append(spec)
        return View(spec.shape, dtype, spec.strides, slot=self._slots + len(self.scratch))

    def error_flag(self, cause: str) -> View:
        """The argument for `report` in a kernel. `cause` has `{}` where the bad value goes."""
        offset = self.device.errors.reserve(self._op_name, cause)
        return View((2,), "int64", (1,), slot=self._slots, offset=offset)

    def take_back(self, first: int, view: View) -> list[Launch | Product]:
        """Remove the steps from `first` on that use this array, and those that must follow them."""
        steps, self.steps = self.steps[first:], self.steps[:first]
        taken, used, written = [], set[int](), {view.slot}
        for step in steps:
            views = step.views()
            uses, writes = {v.slot for v in views}, {v.slot for v in views if v.writable}
            if uses & written or writes & used:
                taken.append(step)
                used, written = used | uses, written | writes
            else:
                self.steps.append(step)
        return taken

    def launch(
        self,
        kernel: Kernel,
        blocks: int,
        threads: int,
        /,
        *,
        shared: int = 0,
        cluster: int = 1,
        occupancy: int = 1,
        persistent: int = 0,
        overlap: bool = True,
        **arguments: Any,
    ) -> int:
        """Add a launch on a one-dimensional grid, and return its number of blocks.

        Args:
            shared: Bytes of shared memory for each block.
            occupancy: Blocks that must fit on a multiprocessor, which caps their registers.
            persistent: If set, the grid is cut to the blocks that the device holds at once,
                in multiples of this number.
            overlap: Whether to use programmatic dependent launch where the card has it.
            arguments: The kernel's, as `source` describes. It also gets THREADS.
        """
        if not blocks:
            return 0
        if shared > self.device.max_shared:
            limit = self.device.max_shared
            raise ValueError(f"these sizes need {shared} bytes of shared memory, over {limit}")
        members, values = declare({"THREADS": threads, **arguments})
        threads, shared, cluster, occupancy = map(int, (threads, shared, cluster, occupancy))
        variant = Variant(kernel, members, (threads, occupancy))
        if persistent:
            if self._may_guess and not self.device.has_compiled(variant):
                resident, self.guessed = self.device.multiprocessors * occupancy, True
            else:
                trial = Launch(variant, values, cluster, threads, shared, cluster, overlap)
                resident = self.device.resident_blocks(trial)
            blocks = min(blocks, max(resident // persistent, 1) * persistent)
        if blocks > MAX_GRID:
            raise ValueError(f"these sizes need {blocks} thread blocks, over {MAX_GRID}")
        self.steps.append(Launch(variant, values, blocks, threads, shared, cluster, overlap))
        return blocks

    def product(
        self,
        a: View,
        b: View,
        out: View,
        *,
        alpha: float = 1.0,
        beta: float = 0.0,
        tf32: bool = False,
    ) -> None:
        """Add a cuBLAS product. `ops.shared.copy.operand` makes any matrix fit for one."""
        if out.size:
            self.steps.append(Product(a, b, out, alpha, beta, tf32))

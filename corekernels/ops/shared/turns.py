"""The grids of kernels that start early, to read their constants while the one before runs."""

from __future__ import annotations

from corekernels.runtime.plan import Device

_RESERVED = 1024  # bytes of shared memory that the card keeps for each block


def half_of(device: Device) -> int:
    """The most shared memory with which two blocks fit on a multiprocessor."""
    return (device.max_shared - _RESERVED) // 2


def in_turns(device: Device, blocks: int, shared: int) -> tuple[int, int]:
    """Blocks and shared memory with which a kernel takes half of every multiprocessor.

    Then a block that ends makes room for just one of a later kernel. Otherwise those crowd onto
    the multiprocessors that are free first. The added blocks have no work.
    """
    if device.arch != 90:
        return blocks, shared
    return max(blocks, device.multiprocessors), max(shared, half_of(device))

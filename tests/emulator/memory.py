"""Host buffers between guard pages, which stand in for device memory."""

import ctypes
import itertools
import mmap

import numpy as np

POISON = 0xFF  # NaN in every floating dtype
_PAGE = mmap.PAGESIZE
_libc = ctypes.CDLL(None)
_turn = itertools.count()


def guarded(size, at_end=None):
    """`size` poisoned, aligned bytes. Most touch the guard after them, some the one before."""
    room = -(-size // _PAGE) * _PAGE
    whole = np.frombuffer(mmap.mmap(-1, room + 2 * _PAGE), np.uint8)
    whole[_PAGE:-_PAGE] = POISON
    for guard in (0, _PAGE + room):
        assert (
            _libc.mprotect(ctypes.c_void_p(whole.ctypes.data + guard), ctypes.c_size_t(_PAGE), 0)
            == 0
        )
    at_end = next(_turn) % 5 > 0 if at_end is None else at_end
    start = _PAGE + (room - size) // 16 * 16 * at_end
    return whole[start : start + size]


class Emulated(np.ndarray):
    """A NumPy array whose ops run on the emulator."""


def empty(shape, dtype, strides):
    size = dtype.itemsize * (1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True)))
    memory = guarded(size if all(shape) else 0)
    return Emulated(shape, dtype, memory, strides=[s * dtype.itemsize for s in strides])

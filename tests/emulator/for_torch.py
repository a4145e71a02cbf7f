"""Lets torch's tensors on the CPU stand for a GPU's, so that their plans run on the emulator."""

import contextlib
from unittest import mock

import torch

from corekernels.adapters.torch import _dispatch
from corekernels.adapters.torch._backend import DTYPES, TorchBackend
from corekernels.runtime import execute
from corekernels.runtime.backend import HOST
from tests.emulator import BACKEND


def _allocator(self, dtype, order, index):
    def allocate(shape, strides):
        made = torch.empty_strided(shape, strides, dtype=DTYPES[dtype], device="cpu")
        made.untyped_storage().fill_(255)
        return made

    return allocate


@contextlib.contextmanager
def emulating_torch(arch=90):
    view = TorchBackend.view

    def placed(self, array):
        found, index = view(self, array)
        return found, arch if index == HOST else index

    replaced = {"view": placed, "allocator": _allocator, "stream": staticmethod(lambda index: 0)}
    replaced |= {
        "device": lambda _, index: BACKEND.devices[index],
        "workspace": lambda *_: torch.empty(0),
    }
    try:
        execute.forget(), _dispatch._latest.clear()
        with mock.patch.multiple(TorchBackend, **replaced):
            yield
    finally:
        execute.forget(), _dispatch._latest.clear()

"""The emulator can fail: each planted fault is caught."""

from pathlib import Path

import numpy as np
import pytest

from corekernels.runtime.plan import Plan
from corekernels.runtime.source import Kernel
from corekernels.runtime.views import View
from tests.emulator import BACKEND, KernelFault, emulating, memory
from tests.targets import NEEDS_X86

pytestmark = NEEDS_X86

KERNEL = Kernel(Path(__file__).parent / "emulator" / "faults.cu", "reverse")
FAULTS = ("MISALIGNED", "SHARED_OVERRUN", "NO_BARRIER", "LONELY_SHUFFLE", "UNWRITTEN", "SHIFT")


def check_reverse(**faults):
    plan = Plan(BACKEND.device(90), "reverse", slots=2)
    x, y = (View((64,), "float32", (1,), slot) for slot in (0, 1))
    plan.launch(KERNEL, 1, 64, shared=256, x=x, y=y, **dict.fromkeys(FAULTS, 0) | faults)
    launch, pack = plan.device.launcher(plan.steps[0]), plan.steps[0].arguments.packer(None)
    for order in range(3):
        for at_end in (True, False):
            source, target = (memory.guarded(256, at_end).view("float32") for _ in range(2))
            source[:] = np.arange(64)
            with emulating(order=order):
                launch(1, pack([source.ctypes.data, target.ctypes.data]), 0)
            np.testing.assert_array_equal(target, source[::-1])


def test_the_sound_kernel_passes():
    check_reverse()


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ({"SHIFT": 1}, KernelFault, "out of bounds"),
        ({"SHARED_OVERRUN": 1}, KernelFault, "out of bounds"),
        ({"MISALIGNED": 1}, KernelFault, "misaligned"),
        ({"LONELY_SHUFFLE": 1}, KernelFault, "deadlock"),
        ({"NO_BARRIER": 1}, AssertionError, "nan"),
        ({"UNWRITTEN": 1}, AssertionError, "nan"),
    ],
    ids=str,
)
def test_a_planted_fault_is_caught(fault, error, message):
    with pytest.raises(error, match=message):
        check_reverse(**fault)

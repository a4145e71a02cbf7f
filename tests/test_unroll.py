"""UNROLL under NVRTC itself: the emulator's g++ ignores the pragma."""

from corekernels.runtime.source import HEADERS
from tests.nvrtc import compile_source

SOURCE = """
template <bool WANTED> DEVICE void fill(int* x) {
  FIRST_LOOP
  UNROLL for (int i = 0; i < 64; ++i) x[i] = x[i + 64] * x[i + 128];
}
extern "C" __global__ void entry(int* x) { fill<false>(x); }
"""


def test_a_discarded_loop_does_not_take_the_next_one_with_it():
    discarded = "if constexpr (WANTED) UNROLL for (int i = 0; i < 2; ++i) { x[i] = 1; }"
    source = (HEADERS / "types.cuh").read_text() + SOURCE
    cubins = [compile_source(source.replace("FIRST_LOOP", s), 90)[0] for s in ("", discarded)]
    assert len(cubins[0]) == len(cubins[1])

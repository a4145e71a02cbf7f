"""Every kernel compiles cleanly under NVRTC for every architecture, and is emulated."""

import functools

import pytest

from corekernels.runtime.source import PACKAGE
from corekernels.runtime.toolchain import nvrtc_version
from tests.nvrtc import compile_source
from tests.planning import KERNELS, OP_BENCHMARKS, case_variants, launches_of

pytestmark = pytest.mark.compiles

HOPPER_ONLY = {}
"""Kernels that the emulator can't run, each with the portable kernel that does the same job."""


@functools.cache
def benchmarked_kernels():
    launches = map(launches_of, OP_BENCHMARKS)
    return {launch.variant.kernel.name for each in launches for launch in each}


def test_every_kernel_is_reached_by_an_emulated_case():
    assert len(KERNELS) == len(set(KERNELS)), "two kernels share a name"
    assert set(KERNELS) - set(case_variants()) == set(HOPPER_ONLY)
    assert set(HOPPER_ONLY.values()) <= set(case_variants())


def test_cuda_sources_read_the_same_in_any_locale():
    sources = [*PACKAGE.rglob("*.cu"), *PACKAGE.rglob("*.cuh")]
    assert [file.name for file in sources if not file.read_bytes().isascii()] == []


@pytest.mark.parametrize("arch", [80, 90, 100, 120])
@pytest.mark.parametrize("kernel", KERNELS)
def test_compiles_without_a_warning(kernel, arch):
    if kernel not in case_variants(arch):
        assert any(kernel in case_variants(other) for other in (80, 90))
        pytest.skip("this architecture uses another kernel")
    if arch == 90 and kernel in benchmarked_kernels():
        pytest.skip("the test of spills compiles it")
    quickly = arch != 90 and kernel in case_variants(90)  # which optimises it in full
    assert compile_source(case_variants(arch)[kernel][0].source(), arch, quickly)[1] == []


@pytest.mark.parametrize("name", OP_BENCHMARKS)
def test_no_register_spills_at_the_benchmark_shapes(name):
    for launch in launches_of(name):
        _, warnings, spilled, _ = compile_source(launch.variant.source(), 90)
        assert (warnings, spilled) == ([], 0), launch.variant.kernel.name


def test_three_blocks_of_a_wide_rms_norm_share_a_multiprocessor():
    """With two, the forward takes 15% longer."""
    if nvrtc_version() != (13, 0):
        pytest.skip("each compiler allots its own number of registers")
    launches = launches_of("rms_norm_8192x7168")
    forwards = [each for each in launches if each.variant.kernel.name == "rms_norm_forward"]
    assert len(forwards) == 2  # with and without the statistics for backward
    for launch in forwards:
        assert 3 * launch.threads * compile_source(launch.variant.source(), 90)[3] <= 65536

"""`python -m corekernels`, compiling ahead, and the call log."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import corekernels as ck
from corekernels.__main__ import main
from corekernels._warming import RECIPES
from corekernels.adapters import flashinfer, sglang
from corekernels.runtime import driver, toolchain
from corekernels.runtime.phantom import Phantom
from tests.harness import BF16, F16, F32
from tests.planning import Recorder
from tests.targets import NEEDS_X86


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parent.parent,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def recorder(monkeypatch):
    """Stands in for every GPU, and lists what would be compiled."""
    device = Recorder(90)
    monkeypatch.setattr(driver, "cuda_device", lambda index: device)
    return device


@pytest.mark.parametrize("width", [128, 127])
def test_warm_up_compiles_all_that_an_engine_then_launches(recorder, width):
    ck.warm_up([op for op in RECIPES if width == 128 or "nvfp4" not in op], width, [F16, BF16])
    warmed, recorder.launches = {launch.variant for launch in recorder.launches}, []

    def array(*shape, dtype=BF16, strides=None):
        return Phantom(recorder, shape, dtype, strides)

    for tokens in (1, 7, 9000):
        x, weight, packed = array(tokens, width), array(width), array(tokens, 2 * width)
        q, k = (array(tokens, heads, width, strides=(8 * width, width, 1)) for heads in (4, 2))
        sglang.rmsnorm(x, weight)
        sglang.fused_add_rmsnorm(x, x, weight)
        ck.fused_add_rms_norm(x, x, weight)
        ck.qk_norm(q, k, weight, weight, out=(q, k))
        sglang.fused_inplace_qknorm_across_heads(x, x, weight, weight)
        flashinfer.silu_and_mul(packed, x)
        flashinfer.gelu_and_mul(packed)
        flashinfer.gelu_tanh_and_mul(packed, enable_pdl=False)
        for experts in (1, 3, 64) if width == 128 else ():
            per_expert = array(experts, dtype=F32), array(experts, dtype="int32")
            ck.silu_and_mul_nvfp4(array(experts, tokens, 256), *per_expert, zero_masked_rows=False)
    assert recorder.launches and {launch.variant for launch in recorder.launches} <= warmed


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((["rms_norm", "rmsnorm"], 64), ValueError, "ops must be 'rms_norm', .* got 'rmsnorm'"),
        (("rms_norm", [64, 0]), ValueError, "widths must be at least 1"),
        (("rms_norm", "64"), TypeError, "widths must be of type int"),
        (("rms_norm", 64, "float64"), ValueError, "dtypes must be 'float32'"),
        ((["rms_norm", "silu_and_mul_nvfp4"], 40), ValueError, "widths must be multiples of 16"),
    ],
)
def test_warm_up_refuses_bad_input_before_it_compiles(recorder, arguments, error, message):
    with pytest.raises(error, match="warm_up: " + message):
        ck.warm_up(*arguments)
    assert not recorder.launches


def test_the_warm_command_shows_progress(recorder, capsys):
    assert main(["warm", "rms_norm", "qk_norm", "--widths", "64", "4096", "--jobs", "2"]) == 0
    assert len({launch.variant for launch in recorder.launches}) == 4
    assert "4/4" in capsys.readouterr().err


@pytest.mark.parametrize("command", [[], ["warm", "rms_norm", "--widths", "64"]])
def test_the_command_says_what_to_install(monkeypatch, capsys, command):
    monkeypatch.setattr(toolchain, "driver_version", lambda: (13, 0))
    monkeypatch.setattr(driver, "no_gpu", lambda: False)
    monkeypatch.setattr(toolchain, "cupy_builds", lambda: [])
    monkeypatch.setattr(toolchain, "load_cupy", toolchain.load_cupy.__wrapped__)
    monkeypatch.setattr(driver, "cuda_device", lambda index: toolchain.load_cupy())
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert main(command) == 1
    assert "pip install 'cupy-cuda13x[ctk]'" in capsys.readouterr().err


def test_the_command_succeeds_where_there_is_no_gpu():
    assert "GPU          none" in python("-m", "corekernels", CUDA_VISIBLE_DEVICES="").stdout


@pytest.mark.gpu
def test_the_command_reports_the_gpu_and_runs_a_kernel(capsys):
    assert main([]) == 0
    names = {line.split()[0] for line in capsys.readouterr().out.splitlines()}
    assert names >= {"Cache", "Driver", "CuPy", "NVRTC", "cuda:0", "Kernel"}


@pytest.mark.gpu
def test_a_process_compiles_nothing_after_the_warm_command(tmp_path):
    cache = {"CUPY_CACHE_DIR": str(tmp_path)}
    python("-m", "corekernels", "warm", "rms_norm", "silu_and_mul", "--widths", "64", **cache)
    written = {entry: entry.stat().st_mtime_ns for entry in tmp_path.iterdir()}
    serve = """
import corekernels as ck, cupy, ml_dtypes
x = cupy.empty((300, 128), ml_dtypes.bfloat16)
ck.rms_norm(ck.silu_and_mul(x), x[0, :64])
"""
    python("-c", serve, **cache)
    assert len(written) == 2
    assert {entry: entry.stat().st_mtime_ns for entry in tmp_path.iterdir()} == written


@NEEDS_X86
def test_the_log_names_each_call_its_kernel_and_the_time_to_compile():
    program = """
import corekernels as ck, numpy as np
from tests.emulator import Emulated
x = np.ones((3, 512), "float32")
for array in (x, x.view(Emulated), x.view(Emulated)):
    ck.silu_and_mul(array)
"""
    lines = python("-c", program, COREKERNELS_LOG="1").stderr.splitlines()
    host, gpu = (f"silu_and_mul(x=float32[3, 512]) on {where}" for where in ("the CPU", "cuda:90"))
    host, gpu, first = host + ": NumPy", gpu + ": gated_forward", "; planned and compiled in"
    untimed = [re.sub(r" [\d.]+ ms$", "", line) for line in lines]
    assert untimed == [host + first, host, gpu + first, gpu, gpu]
    assert not python("-c", program, COREKERNELS_LOG="0").stderr

"""What only a GPU can show: streams, graphs, threads, processes, memory and huge arrays."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import corekernels as ck
from tests.producers import Producer

pytestmark = pytest.mark.gpu

ROOT = Path(__file__).parent.parent


@pytest.fixture
def cupy():
    import cupy

    return cupy


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda", dtype=dtype)


def normed(x):
    return F.rms_norm(x.double(), x.shape[-1:], eps=1e-6).to(x.dtype)


def test_the_last_rows_past_two_to_the_31_elements_are_right():
    x = randn(524_289, 4096, dtype=torch.bfloat16)
    y, saved = ck.rms_norm_forward(x)
    torch.testing.assert_close(y[-2:], normed(x[-2:]))
    dx, _ = ck.rms_norm_backward(saved, x[:1].expand_as(x))
    _, alone = ck.rms_norm_forward(x[-2:])
    assert torch.equal(dx[-2:], ck.rms_norm_backward(alone, x[:1].expand(2, -1))[0])
    del dx, saved

    assert torch.equal(ck.swiglu(x, x, out=y)[-2:], ck.swiglu(x[-2:], x[-2:]))

    target = torch.randint(4096, (len(x),), device="cuda")
    expected = F.cross_entropy(x[-2:].float(), target[-2:], reduction="none")
    torch.testing.assert_close(ck.cross_entropy(x, target, reduction="none")[-2:], expected)

    q, out = (t.view(1, -1, 32, 128).transpose(1, 2) for t in (x, y))
    cos, sin = x[:, :64], x[:, 64:128]
    ck.rope(q, q[:, :0], cos, sin, out=(out, None))
    last = q[:, :, -2:]
    assert torch.equal(out[:, :, -2:], ck.rope(last, last, cos[-2:], sin[-2:])[0])


def test_torch_calls_run_on_the_current_side_stream():
    x, values, side = torch.zeros(64, 512, device="cuda"), randn(64, 512), torch.cuda.Stream()
    ck.rms_norm(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)  # a call on any other stream would see zeros
        y = ck.rms_norm(x.copy_(values))
    side.synchronize()
    torch.testing.assert_close(y, normed(values))


def test_cupy_calls_run_on_the_current_side_stream(cupy):
    x, values, side = torch.zeros(64, 512, device="cuda"), randn(64, 512), torch.cuda.Stream()
    view = cupy.from_dlpack(x)
    ck.rms_norm(view)
    torch.cuda.synchronize()
    with torch.cuda.stream(side), cupy.cuda.ExternalStream(side.cuda_stream):
        torch.cuda._sleep(200_000_000)
        x.copy_(values)
        y = ck.rms_norm(view)
    side.synchronize()
    torch.testing.assert_close(torch.from_dlpack(y), normed(values))


def test_a_foreign_input_may_be_dropped_right_after_the_call(cupy):
    values = randn(64, 512)
    ck.rms_norm(Producer(values))
    with cupy.cuda.Stream(non_blocking=True) as side:
        with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
            torch.cuda._sleep(200_000_000)
        y = ck.rms_norm(Producer(values.clone()))
    for _ in range(8):  # torch would hand the clone's memory to one of these
        torch.zeros_like(values)
    side.synchronize()
    assert isinstance(y, cupy.ndarray)
    torch.testing.assert_close(torch.from_dlpack(y), normed(values))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_inputs_device_and_leaves_the_current_one():
    x = torch.randn(4, 64, device="cuda:1")
    torch.testing.assert_close(ck.rms_norm(x), normed(x))
    assert torch.cuda.current_device() == 0


def test_a_cupy_graph_keeps_its_scratch_through_later_calls(cupy):
    def step(x, weight, target):
        loss, saved = ck.fused_linear_cross_entropy_forward(x, weight, target)
        return loss, *ck.fused_linear_cross_entropy_backward(saved, one)[:2], saved

    one = cupy.asarray(np.float32(1))
    small, large = (
        [cupy.from_dlpack(t) for t in (randn(n, 32), randn(96, 32), torch.arange(n).cuda() % 96)]
        for n in (8, 4096)
    )
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.cuda.Device().synchronize()
        expected = [a.get() for a in step(*small)[:3]]
        stream.begin_capture()
        found = step(*small)
        graph = stream.end_capture()
        step(*large)
        bystanders = [cupy.zeros((8, 96), "float32") for _ in range(8)]
        graph.launch()
        for got, want in zip(found, expected, strict=False):
            np.testing.assert_array_equal(got.get(), want)
        assert not any(a.get().any() for a in bystanders)


def test_a_first_call_may_be_made_while_capturing():
    x, graph = randn(3, 1234), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ck.rms_norm(x)
    graph.replay()
    torch.testing.assert_close(y, normed(x))


def test_eight_threads_may_call_at_once():
    def work(index):
        x = randn(index + 1, 300 + 8 * index)
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            stream.wait_stream(torch.cuda.default_stream())
            results = [ck.rms_norm(x) for _ in range(200)]
            torch.testing.assert_close(torch.stack(results), normed(x).expand(200, -1, -1))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_a_thread_that_never_used_cuda_may_call(cupy):
    x = randn(4, 64)
    for array in (x, cupy.from_dlpack(x)):
        with ThreadPoolExecutor(1) as pool:
            y = pool.submit(ck.rms_norm, array).result()
        torch.testing.assert_close(torch.from_dlpack(y), normed(x))


def test_ten_thousand_calls_leave_memory_flat_and_cupys_pool_alone(cupy):
    x, weight = randn(8, 256).requires_grad_(), randn(256).requires_grad_()
    pool, allocator = cupy.get_default_memory_pool(), cupy.cuda.get_allocator()

    def calls(count):
        for i in range(count):
            _, saved = ck.rms_norm_forward(x, weight)
            ck.rms_norm_backward(saved, x)
            if i % 10 == 0:
                with pytest.raises(ValueError, match="weight"):
                    ck.rms_norm(x, weight[1:])
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        return torch.cuda.memory_allocated(), pool.total_bytes(), resident

    before, after = calls(500), calls(10_000)
    assert after[0] <= before[0]
    assert after[1] == before[1]
    assert after[2] - before[2] < 8 << 20
    assert cupy.cuda.get_allocator() == allocator


def test_arrays_on_different_devices_are_refused(cupy):
    with pytest.raises(ValueError, match="x is on cuda:0 but weight is on the CPU"):
        ck.rms_norm(randn(2, 8), torch.ones(8))
    with pytest.raises(ValueError, match=r"weight is on the CPU .* move it with cupy\.asarray"):
        ck.rms_norm(cupy.from_dlpack(randn(2, 8)), np.ones(8, "float32"))


def test_a_flipped_cupy_array_survives_dlpack(cupy):
    x = randn(3, 4)
    y = ck.rms_norm(Producer(cupy.from_dlpack(x)[::-1, ::-1]))
    torch.testing.assert_close(torch.from_dlpack(y), normed(x.flip(0, 1)))


PROGRAM = """
import corekernels as ck, numpy as np
from corekernels.runtime.toolchain import load_cupy
cupy = load_cupy()
for rows in (1, 7, 1000, 9000):
    y = ck.rms_norm(cupy.asarray(np.full((rows, 64), 3, "float16")))
    assert (y.get() == 1).all()
"""


def start(**environment):
    inherited = {name: value for name, value in os.environ.items() if name != "CUPY_CACHE_DIR"}
    return subprocess.Popen([sys.executable, "-c", PROGRAM], cwd=ROOT, env=inherited | environment)


def test_eight_processes_share_one_cache_which_heals(tmp_path):
    workers = [start(CUPY_CACHE_DIR=str(tmp_path)) for _ in range(8)]
    assert [worker.wait() for worker in workers] == [0] * 8
    (entry,) = tmp_path.iterdir()  # one kernel serves every row count
    written = entry.stat().st_mtime_ns

    assert start(CUPY_CACHE_DIR=str(tmp_path)).wait() == 0
    assert entry.stat().st_mtime_ns == written, "a second process compiled again"

    entry.write_bytes(entry.read_bytes()[:100])
    assert start(CUPY_CACHE_DIR=str(tmp_path)).wait() == 0
    assert entry.stat().st_size > 100


def test_works_with_a_home_that_cannot_be_written(tmp_path):
    (tmp_path / "home").touch()  # a file, since root may write to any folder
    assert start(HOME=str(tmp_path / "home"), TMPDIR=str(tmp_path)).wait() == 0
    assert list(tmp_path.glob("corekernels-*/*.cubin"))


def test_import_creates_no_context_so_a_fork_can_use_the_gpu():
    program = "import os, corekernels\nif pid := os.fork(): os._exit(bool(os.waitpid(pid, 0)[1]))\n"
    subprocess.run([sys.executable, "-c", program + PROGRAM], cwd=ROOT, check=True)

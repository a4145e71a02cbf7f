import gc
import os

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if "PYTEST_XDIST_WORKER" in os.environ:
    for threads in ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
        os.environ.setdefault(threads, "1")

import torch

from corekernels.adapters.torch import _dispatch
from corekernels.runtime import execute
from tests import USUAL_THRESHOLDS, targets
from tests.emulator import build

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail if there is no GPU")


def pytest_configure(config):
    gc.freeze()
    if config.getoption("--require-gpu") and not targets.HAS_GPU:
        raise pytest.UsageError("--require-gpu was given, but torch finds no CUDA GPU")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not targets.HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_collection_finish(session):
    swept = [getattr(i, "callspec", None) for i in session.items if i.path.name == "test_sweep.py"]
    swept = [call.params for call in swept if call and call.params.get("target") == "emulator"]
    if swept:
        from tests.planning import emulated_variants

        variants = emulated_variants((params["case"], params["dtype"]) for params in swept)
        build.expected = lambda: variants
    gc.freeze()  # or each full collection walks through everything that was imported
    if targets.HAS_GPU:  # garbage may hold its memory, which all workers share
        gc.set_threshold(*USUAL_THRESHOLDS)


@pytest.fixture(autouse=True)
def seeded():
    # torch.manual_seed formats a traceback for each kind of accelerator that has not started.
    (torch if targets.HAS_GPU else torch.default_generator).manual_seed(0)


@pytest.fixture(params=targets.PARAMS)
def target(request):
    """Each place where an op can run: NumPy, the emulator, and a GPU through CuPy."""
    return targets.TARGETS[request.param]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Each torch device."""
    return request.param


@pytest.fixture
def forget_programs():
    """A function after which every call is planned anew. It also runs before and after the test."""

    def forget():
        execute.forget()
        _dispatch._latest.clear()

    forget()
    yield forget
    forget()

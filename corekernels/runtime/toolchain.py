"""Finds the driver, CuPy and NVRTC, or says in one error what to install, and compiles."""

from __future__ import annotations

import ctypes
import functools
import getpass
import importlib
import os
import stat
import sys
import tempfile
import threading
from importlib import metadata
from pathlib import Path
from typing import Any

OLDEST_DRIVER, OLDEST_NVRTC = 12, (12, 1)
_SPECIFIC = (90, 100)
"""The cards whose own instructions our kernels use, which takes the "a" target."""

_compiling = threading.local()


class SetupError(RuntimeError):
    """The driver, CuPy or NVRTC is missing, or their versions don't go together."""


@functools.cache
def driver_library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise SetupError(
            "corekernels: no NVIDIA driver was found. Install one for CUDA 12 or 13, "
            "or pass arrays in host memory, which need none."
        ) from error


def bindings() -> Any:
    """NVIDIA's module for the driver. It takes 0.1 s to import, so only a GPU's user does."""
    driver_library()
    return importlib.import_module("cuda.bindings.driver")


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports. `bindings` can't ask one that is too old."""
    version = ctypes.c_int()
    driver_library().cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def cupy_builds() -> list[int]:
    """The CUDA major versions for which a CuPy wheel is installed."""
    found = (m for m in (12, 13) if any(metadata.distributions(name=f"cupy-cuda{m}x")))
    return list(found)


def cache_folder() -> Path:
    """Where compiled kernels go: CuPy's folder, or a private temporary one if that is read-only."""
    if "CUPY_CACHE_DIR" in os.environ:
        return Path(os.environ["CUPY_CACHE_DIR"])
    usual = Path(os.path.expanduser("~/.cupy/kernel_cache"))
    try:
        usual.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=usual).close()
    except OSError:
        return _private_folder()
    return usual


def _private_folder() -> Path:
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    folder = Path(tempfile.gettempdir(), f"corekernels-{user}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    # The cache holds code that we run, so nobody else may be able to write there.
    if found.st_uid == user and stat.S_ISDIR(found.st_mode) and not found.st_mode & 0o022:
        return folder
    return Path(tempfile.mkdtemp(prefix="corekernels-"))


@functools.cache
def load_cupy() -> Any:
    """Import CuPy, after checking that it can compile for this driver."""
    newest = driver_version()[0]
    if newest < OLDEST_DRIVER:
        raise SetupError(f"corekernels: the driver supports CUDA {newest}; update it to 12 or 13.")
    builds = cupy_builds()

    def advice(major: int) -> str:
        stale = " ".join(f"cupy-cuda{m}x" for m in builds if m != major)
        remove = f"pip uninstall {stale}; then " if stale else ""
        return f"To fix it: {remove}pip install 'cupy-cuda{major}x[ctk]'"

    if len(builds) > 1:
        raise SetupError(
            "corekernels: cupy-cuda12x and cupy-cuda13x are both installed and overwrite each "
            f"other. To fix it: uninstall both, then pip install 'cupy-cuda{min(newest, 13)}x[ctk]'"
        )
    if builds and builds[0] > newest:
        raise SetupError(
            f"corekernels: CuPy is built for CUDA {builds[0]} but the driver supports only "
            f"CUDA {newest}. {advice(newest)}"
        )
    if "cupy" not in sys.modules:
        os.environ["CUPY_CACHE_DIR"] = str(cache_folder())  # importing CuPy creates the folder
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise SetupError(
            "corekernels: arrays on a GPU need CuPy, which did not import. "
            + advice(min(newest, 13))
        ) from error
    try:
        nvrtc_version()
    except Exception as error:
        built = f" {builds[0]}" if builds else ""
        raise SetupError(
            f"corekernels: CuPy is built for CUDA{built} but found no NVRTC{built}; "
            f"the driver supports CUDA {newest}. {advice(min(newest, 13))}"
        ) from error
    return cupy


def _nvrtc() -> Any:
    from cuda import pathfinder

    pathfinder.load_nvidia_dynamic_lib("nvrtc")  # CuPy 13 does not look in NVIDIA's wheels
    return importlib.import_module("cupy_backends.cuda.libs.nvrtc")


def nvrtc_version() -> tuple[int, int]:
    return _nvrtc().getVersion()


class _Target(str):
    """An architecture such as "90a". CuPy spells it out for NVRTC, but also takes its `int`."""

    def __int__(self) -> int:
        return int(self.removesuffix("a"))


def target(arch: int) -> str:
    """What to compile for a card of this compute capability."""
    if nvrtc_version() < OLDEST_NVRTC:
        raise SetupError(
            "corekernels: NVRTC {}.{} is older than {}.{}. ".format(*nvrtc_version(), *OLDEST_NVRTC)
            + "To fix it: pip install --upgrade nvidia-cuda-nvrtc-cu12"
        )
    known, family = _nvrtc().getSupportedArchs(), arch - arch % 10
    if arch in known:
        return _Target(f"{arch}a" if arch in _SPECIFIC else arch)
    if family in known and family not in _SPECIFIC:  # its code runs on the family's later cards
        return _Target(family)
    major, minor = nvrtc_version()
    package = "nvidia-cuda-nvrtc-cu12" if major == 12 else "nvidia-cuda-nvrtc"
    raise SetupError(
        f"corekernels: NVRTC {major}.{minor} can't compile for compute capability "
        f"{arch // 10}.{arch % 10}. To fix it: pip install --upgrade {package}, "
        "or a torch built for a newer CUDA, since torch brings its own NVRTC"
    )


def _our_options() -> tuple[str, ...]:
    """Multiplies and adds are fused only where the source says `fmaf`, so that all variants of a
    kernel round alike. `--minimal` saves parsing the built-in declarations of textures and of the
    device runtime.
    """
    minimal = ("--minimal",) if nvrtc_version() >= (12, 4) else ()
    return ("-std=c++17", "--fmad=false", *minimal)


def compile_options(arch: int) -> tuple[str, ...]:
    """Our options and CuPy's: with these, NVRTC alone makes the code that `load_kernel` does."""
    by_cupy = ("-ftz=true", f"-arch=sm_{target(arch)}", "--device-as-default-execution-space")
    return (*_our_options(), *by_cupy)


@functools.cache
def _let_a_thread_choose_its_target() -> None:
    """`RawModule` always adds an `-arch` of its own, never with an "a", and NVRTC before 12.9
    refuses a second one. So we answer CuPy's question for the target, in our compiles alone.
    """
    compiler: Any = importlib.import_module("cupy.cuda.compiler")
    usual = compiler._get_arch
    compiler._get_arch = lambda: getattr(_compiling, "target", None) or usual()


def load_kernel(source: str, symbol: str, arch: int) -> Any:
    """Compile for a card, or read CuPy's disk cache, and load into the current context."""
    module = load_cupy().RawModule(code=source, options=_our_options())
    _let_a_thread_choose_its_target()
    try:
        _compiling.target = target(arch)
        return module.get_function(symbol).kernel
    finally:
        _compiling.target = None

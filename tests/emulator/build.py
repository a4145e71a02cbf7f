"""Compiles the emulator's runtime and the kernels' unchanged source with g++, through a cache."""

import contextlib
import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
CACHE = HERE.parent.parent / ".cache" / "emulator"

COMMON = ["-std=c++20", "-shared", "-fPIC", "-pipe", "-march=x86-64-v3", "-ffp-contract=off"]
RUNTIME = ["-O3", "-fno-strict-aliasing", "-fno-semantic-interposition"]
KERNEL = [
    "-O0",
    "-w",
    "-nostdlib",  # the runtime has loaded the libraries, and linking to them again is slow
    "-fno-exceptions",
    "-fno-asynchronous-unwind-tables",
    "-fno-strict-aliasing",
    "-fvisibility=hidden",
    "-fno-plt",
    "-fsanitize=alignment",
    "-fsanitize-undefined-trap-on-error",
    "-ftrivial-auto-var-init=pattern",
]
OPTIMISED = ("linear_attention/recurrent_backward.cu", "moe/prefill.cu", "moe/backward.cu")
"""These run for longer than optimising them takes."""
BATCH = 24

expected = dict
"""Returns the (variant, arch) that the tests will ask for. Those of one file are built together,
which parses it once and compiles once the helpers that they share."""


def _library(*text):
    key = hashlib.sha256(repr((text, COMMON, (HERE / "device.h").read_text())).encode())
    return CACHE / f"{key.hexdigest()[:32]}.so"


def _build(source, flags, libraries):
    """Compile one library, and give it each of these names."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        made = Path(folder, "made.so")
        command = ["g++", *COMMON, *flags, f"-I{HERE}", "-xc++", "-", "-o", made]
        done = subprocess.run(command, input=source, text=True, capture_output=True)
        if done.returncode:
            raise RuntimeError(f"g++ failed:\n{done.stderr[:6000]}")
        for library in libraries:
            partial = Path(folder, library.name)
            try:
                os.link(made, partial)
            except OSError:  # some file systems have no hard links
                shutil.copy(made, partial)
            partial.replace(library)


@functools.cache
def runtime():
    source = (HERE / "runtime.cpp").read_text()
    if not (file := _library(source, RUNTIME)).exists():
        _build(source, RUNTIME, [file])
    # PyDLL keeps the GIL, which guards the runtime's global state.
    library = ctypes.PyDLL(str(file), ctypes.RTLD_GLOBAL)
    library.emu_launch.restype = ctypes.c_char_p
    return library


class _Unit(NamedTuple):
    """A variant's source, as the part that its file's variants share and the rest."""

    shared: str
    own: str
    flags: tuple
    library: Path
    symbol: str


@functools.cache
def _unit(variant, arch):
    shared, mark, own = variant.source(HERE).rpartition('#line 1 "arguments"\n')
    shared = f'#include "device.h"\n{shared}'
    if "__CUDA_ARCH__" in shared:  # otherwise one build serves every architecture
        shared = f"#define __CUDA_ARCH__ {10 * arch}\n{shared}"
    flags = KERNEL + ["-Og"] * variant.kernel.path.as_posix().endswith(OPTIMISED)
    library = _library(shared, own, flags)
    symbol = f"entry_{library.stem}"
    arguments, entry = own.rsplit("ENTRY(", 1)
    own = (
        f"#define Args Args_{library.stem}\n{mark}{arguments}#define entry {symbol}\n"
        f"#pragma GCC visibility push(default)\nENTRY({entry}#pragma GCC visibility pop\n"
        "#undef entry\n#undef Args\n"
    )
    return _Unit(sys.intern(shared), own, tuple(flags), library, symbol)


def _build_together(units):
    source = units[0].shared + "".join(unit.own for unit in units)
    _build(source, units[0].flags, [unit.library for unit in units])


@contextlib.contextmanager
def _alone_with(path):
    """Keep other processes from building the same variants meanwhile."""
    import fcntl  # which Windows lacks

    with open(CACHE / f"{path.parent.name}-{path.stem}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@functools.cache
def entry_point(variant, arch):
    runtime()
    unit, path = _unit(variant, arch), variant.kernel.path
    if not unit.library.exists():
        others = [_unit(*each) for each in expected() if each[0].kernel.path == path]
        others = [other for other in dict.fromkeys(others) if other.shared == unit.shared]
        with _alone_with(path):
            missing = [o for o in others if o != unit and not o.library.exists()]
            if missing and not unit.library.exists():
                with contextlib.suppress(RuntimeError):  # a variant's error fails only its tests
                    _build_together([unit, *missing[: BATCH - 1]])
        if not unit.library.exists():
            _build_together([unit])
    return ctypes.CDLL(str(unit.library))[unit.symbol]

"""Compiles the emulator's runtime and the kernels' unchanged source with g++, through a cache."""

import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path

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
    "-fvisibility-inlines-hidden",
    "-fsanitize=alignment",
    "-fsanitize-undefined-trap-on-error",
    "-ftrivial-auto-var-init=pattern",
]


def _build(source, flags):
    key = hashlib.sha256(repr((source, flags, (HERE / "device.h").read_text())).encode())
    library = CACHE / f"{key.hexdigest()[:32]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        command = ["g++", *COMMON, *flags, f"-I{HERE}", "-xc++", "-", "-o", partial]
        done = subprocess.run(command, input=source, text=True, capture_output=True)
        if done.returncode:
            raise RuntimeError(f"g++ failed:\n{done.stderr[:6000]}")
        partial.replace(library)
    return str(library)


@functools.cache
def runtime():
    # PyDLL keeps the GIL, which guards the runtime's global state.
    source = (HERE / "runtime.cpp").read_text()
    library = ctypes.PyDLL(_build(source, RUNTIME), ctypes.RTLD_GLOBAL)
    library.emu_launch.restype = ctypes.c_char_p
    return library


@functools.cache
def entry_point(variant, arch):
    runtime()
    source = f'#include "device.h"\n{variant.source(HERE)}'
    if "__CUDA_ARCH__" in source:  # otherwise one build serves every architecture
        source = f"#define __CUDA_ARCH__ {10 * arch}\n{source}"
    return ctypes.CDLL(_build(source, KERNEL)).entry

"""Compiles CUDA source as CuPy does for a user, with no GPU and no torch.

`python -m tests.nvrtc FOLDER ARCH MAJOR` compiles each .cu file in a folder with NVRTC of that
major version, and fails on a warning.
"""

import re
import sys
from pathlib import Path

from corekernels.runtime.toolchain import compile_options, nvrtc_version


def compile_source(source, arch):
    """Return (cubin, warnings, bytes spilled, registers)."""
    from cupy_backends.cuda.libs import nvrtc

    added_by_cupy = ("-ftz=true", f"-arch=sm_{arch}", "--device-as-default-execution-space")
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(
            program, (*compile_options(arch), *added_by_cupy, "--ptxas-options=-v")
        )
        log, cubin = nvrtc.getProgramLog(program), nvrtc.getCUBIN(program)
    except nvrtc.NVRTCError:
        raise AssertionError(nvrtc.getProgramLog(program)[:4000]) from None
    finally:
        nvrtc.destroyProgram(program)
    # NVRTC keeps the first of two -arch options, which is how we get the "a" targets.
    assert f"for 'sm_{arch}{'a' * (arch in (90, 100))}'" in log, log
    warnings = [
        line
        for line in log.splitlines()
        if re.search("warning|Performance Loss", line) and "-arch" not in line
    ]
    spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    return cubin, warnings, spilled, int(re.search(r"Used (\d+) registers", log)[1])


if __name__ == "__main__":
    files = sorted(Path(sys.argv[1]).glob("*.cu"))
    assert files
    assert nvrtc_version()[0] == int(sys.argv[3])
    for file in files:
        warnings = compile_source(file.read_text(), int(sys.argv[2]))[1]
        assert not warnings, (file, warnings)
    print(f"NVRTC {nvrtc_version()} compiled {len(files)} kernels")

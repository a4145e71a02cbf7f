"""Compiles CUDA source as CuPy does for a user, with no GPU and no torch.

`python -m tests.nvrtc FOLDER VERSION` compiles each FOLDER/ARCH/*.cu with that version of NVRTC,
such as 12.0, and fails on an error or a warning.
"""

import hashlib
import os
import pickle
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from corekernels.runtime.toolchain import compile_options, nvrtc_version

CACHE = Path(__file__).parent.parent / ".cache" / "nvrtc"
_MEMORY_ACCESS = re.compile(
    r"\b(ld|ldu|st|atom|red|cp\.async)\.(?!param|const|local|bulk\.pref)\S+"
)


def _compile(source, options):
    from cupy_backends.cuda.libs import nvrtc

    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, options)
        return nvrtc.getProgramLog(program), nvrtc.getCUBIN(program), nvrtc.getPTX(program).decode()
    except nvrtc.NVRTCError:
        raise AssertionError(nvrtc.getProgramLog(program)[:4000]) from None
    finally:
        nvrtc.destroyProgram(program)


def compile_source(source, arch, quickly=False):
    """Return (cubin, warnings, bytes spilled, registers). `quickly`, only the compiler warns."""
    options = (*compile_options(arch), "--ptxas-options=-v")
    if quickly and nvrtc_version() >= (13, 0):
        options += ("--Ofast-compile=mid",)
    file = CACHE / hashlib.sha256(repr((source, options, nvrtc_version())).encode()).hexdigest()
    if not file.exists():
        made = pickle.dumps(_compile(source, options))
        CACHE.mkdir(parents=True, exist_ok=True)
        (partial := file.with_suffix(f".{threading.get_native_id()}")).write_bytes(made)
        partial.replace(file)
    log, cubin, ptx = pickle.loads(file.read_bytes())
    assert f"for 'sm_{arch}{'a' * (arch in (90, 100))}'" in log, log
    warnings = [line for line in log.splitlines() if re.search("warning|Performance Loss", line)]
    if arch >= 90 and not quickly and ".entry ck_" in ptx:
        # The kernel before ours may still be writing until this instruction.
        before, _ = ptx[ptx.index(".entry ck_") :].rsplit("griddepcontrol.wait", 1)
        early = [found[0] for found in _MEMORY_ACCESS.finditer(before)]
        if "#define WAITS_ITSELF true" in source:  # it may read constants, and report an index
            early = [each for each in early if not re.search("^ld|shared|_group|volatile", each)]
        warnings += [f"{access} before waiting" for access in early]
    spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    return cubin, warnings, spilled, int(re.search(r"Used (\d+) registers", log)[1])


def _faults(file):
    try:
        return compile_source(file.read_text(), int(file.parent.name))[1]
    except AssertionError as error:
        return [str(error)]


if __name__ == "__main__":
    files, version = sorted(Path(sys.argv[1]).glob("*/*.cu")), "{}.{}".format(*nvrtc_version())
    assert files
    assert version == sys.argv[2], version
    failed = 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for file, faults in zip(files, pool.map(_faults, files), strict=True):
            if faults:
                failed += 1
                print(file, *faults, sep="\n", flush=True)
    print(f"NVRTC {version} compiled {len(files) - failed} of {len(files)} kernels cleanly")
    sys.exit(bool(failed))

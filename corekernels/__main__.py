"""`python -m corekernels` checks this machine's set-up. `warm` compiles kernels ahead."""

from __future__ import annotations

import argparse
import platform
import sys
import time
from collections.abc import Iterator, Sequence

import numpy as np

import corekernels as ck
from corekernels.models import _commands

from ._warming import RECIPES
from .runtime import driver, toolchain
from .runtime.views import FLOATS


def _findings(device: int) -> Iterator[tuple[str, object]]:
    """What there is, in the order in which a first call needs it."""
    yield "corekernels", f"{ck.__version__}, Python {platform.python_version()}"
    yield "NumPy", np.__version__
    yield "Cache", toolchain.cache_folder()
    try:
        version = toolchain.driver_version()
    except toolchain.SetupError:
        version = None
    if version is None or driver.no_gpu():
        reason = "the driver sees none" if version else "there is no NVIDIA driver"
        yield "GPU", f"none: {reason}. Arrays in host memory work, on NumPy."
        return
    yield "Driver", "for CUDA {}.{}".format(*version)
    cupy = toolchain.load_cupy()
    yield "CuPy", cupy.__version__
    yield "NVRTC", "{}.{}".format(*toolchain.nvrtc_version())
    driver.checked(toolchain.bindings().cuInit, 0)
    for index in range(cupy.cuda.runtime.getDeviceCount()):
        gpu = cupy.cuda.runtime.getDeviceProperties(index)
        capability, gib = f"{gpu['major']}.{gpu['minor']}", gpu["totalGlobalMem"] / 2**30
        yield f"cuda:{index}", f"{gpu['name'].decode()}, capability {capability}, {gib:.0f} GiB"

    x, started = np.linspace(-1, 2, 128, dtype=np.float32).reshape(2, 64), time.perf_counter()
    with cupy.cuda.Device(device):
        found = ck.rms_norm(cupy.asarray(x)).get()
    if not np.allclose(found, ck.rms_norm(x), rtol=1e-5, atol=1e-6):
        raise RuntimeError(f"corekernels: rms_norm on cuda:{device} differs from the NumPy path")
    yield "Kernel", f"rms_norm is right on cuda:{device} ({time.perf_counter() - started:.1f} s)"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="corekernels", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    _commands.add_generate(commands.add_parser("generate", help="continue a prompt"))
    _commands.add_finetune(commands.add_parser("finetune", help="train a model on a file"))
    warm = commands.add_parser(
        "warm", help="compile kernels into the disk cache", description="Compile kernels ahead."
    )
    for command, default in ((parser, 0), (warm, argparse.SUPPRESS)):
        command.add_argument("--device", type=int, default=default, help="the GPU's index")
    warm.add_argument("ops", nargs="+", choices=RECIPES, metavar="op", help=", ".join(RECIPES))
    warm.add_argument(
        "--widths", nargs="+", type=int, required=True, help="of a row; of one half for a gated op"
    )
    warm.add_argument("--dtypes", nargs="+", choices=FLOATS, default=["bfloat16"])
    warm.add_argument("--jobs", type=int, help="kernels to compile at once; default: one a core")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        if "run" in args:
            return _commands.run(args)
        if args.command == "warm":
            ck.warm_up(
                args.ops,
                args.widths,
                args.dtypes,
                device=args.device,
                jobs=args.jobs,
                progress=True,
            )
            print(f"The kernels are in {toolchain.cache_folder()}")
        else:
            for name, finding in _findings(args.device):
                print(f"{name:12} {finding}", flush=True)
    except (RuntimeError, ValueError) as error:  # SetupError and CUDA's errors are the former
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""A missing or mismatched driver, CuPy or NVRTC gives one error that says what to install."""

import ctypes
import sys
import tempfile
from types import SimpleNamespace

import pytest

import corekernels as ck
from corekernels.runtime import driver, toolchain


def missing(*_):
    raise OSError


@pytest.mark.parametrize(
    ("newest", "builds", "message"),
    [
        (11, [12], "supports CUDA 11; update it"),
        (13, [], r"need CuPy.* pip install 'cupy-cuda13x\[ctk\]'"),
        (12, [13], "CUDA 13 but the driver supports only CUDA 12.*uninstall cupy-cuda13x.*cuda12x"),
        (13, [12, 13], "both installed"),
        (13, [12], "CUDA 12 but found no NVRTC 12; the driver supports CUDA 13.*cupy-cuda13x"),
    ],
)
def test_the_error_names_the_versions_and_the_package(monkeypatch, newest, builds, message):
    monkeypatch.setattr(toolchain, "driver_version", lambda: (newest, 0))
    monkeypatch.setattr(toolchain, "cupy_builds", lambda: builds)
    monkeypatch.setattr(toolchain, "nvrtc_version", missing)
    monkeypatch.setitem(sys.modules, "cupy", sys if builds else None)
    with pytest.raises(ck.SetupError, match=message):
        toolchain.load_cupy.__wrapped__()


@pytest.mark.parametrize(("version", "known"), [((12, 3), False), ((12, 4), True), ((13, 0), True)])
def test_nvrtc_gets_no_option_that_its_version_refuses(monkeypatch, version, known):
    monkeypatch.setattr(toolchain, "nvrtc_version", lambda: version)
    assert ("--minimal" in toolchain._our_options()) == known


@pytest.mark.compiles
@pytest.mark.parametrize(("arch", "name"), [(80, "80"), (90, "90a"), (100, "100a"), (120, "120")])
def test_cupy_gives_nvrtc_one_target(monkeypatch, arch, name):
    """NVRTC before 12.9 refuses two. All of CuPy's compiling runs, but for what needs a GPU."""
    from cupy._core import core
    from cupy.cuda import compiler

    given, loaded, compile_program = [], [], compiler._NVRTCProgram.compile

    def spy(program, options, *rest):
        given.append(options)
        return compile_program(program, options, *rest)

    def raw_module(code, options):
        def get_function(name):
            core.compile_with_cache(code, options, prepend_cupy_headers=False)
            return SimpleNamespace(kernel=name)

        return SimpleNamespace(get_function=get_function)

    class Module(compiler.function.Module):
        load = loaded.append

    per_device = compiler._get_arch_for_options_for_nvrtc
    monkeypatch.setattr(compiler, per_device.__name__, per_device.__wrapped__)
    monkeypatch.setattr(compiler, "function", SimpleNamespace(Module=Module))
    monkeypatch.setattr(compiler._NVRTCProgram, "compile", spy)
    monkeypatch.setattr(compiler, "_get_arch", lambda: "75")
    monkeypatch.setattr(toolchain, "load_cupy", lambda: SimpleNamespace(RawModule=raw_module))
    uncached = toolchain._let_a_thread_choose_its_target.__wrapped__
    monkeypatch.setattr(toolchain, uncached.__name__, uncached)
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "1")

    toolchain.load_kernel('extern "C" __global__ void nothing() {}', "nothing", arch)

    assert all(sum("-arch" in option for option in options) == 1 for options in given)
    assert f"-arch=sm_{name}" in given[-1]
    assert tuple(o for o in given[-1] if not o.startswith("-I")) == toolchain.compile_options(arch)
    assert compiler._get_arch() == "75", "the user's own kernels keep CuPy's target"
    assert loaded[0].startswith(b"\x7fELF")


def test_a_card_newer_than_nvrtc_gets_its_familys_code_or_advice(monkeypatch):
    nvrtc = SimpleNamespace(getVersion=lambda: (12, 8), getSupportedArchs=lambda: (90, 100, 120))
    monkeypatch.setattr(toolchain, "_nvrtc", lambda: nvrtc)
    assert toolchain.target(121) == "120"
    with pytest.raises(ck.SetupError, match=r"NVRTC 12\.8 .* 10\.3.* nvidia-cuda-nvrtc-cu12"):
        toolchain.target(103)


def test_a_driver_too_old_for_the_bindings_is_left_to_the_advice(monkeypatch):
    monkeypatch.setattr(driver, "driver_version", lambda: (11, 8))
    monkeypatch.setattr(driver, "bindings", missing)
    assert not driver.no_gpu()


def test_no_driver(monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", missing)
    with pytest.raises(ck.SetupError, match="no NVIDIA driver"):
        toolchain.driver_library.__wrapped__()


def test_the_cache_moves_to_a_private_folder_when_home_cannot_be_written(monkeypatch, tmp_path):
    (tmp_path / "home").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("CUPY_CACHE_DIR", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder = toolchain.cache_folder()
    assert folder.parent == tmp_path
    assert toolchain.cache_folder() == folder

    folder.chmod(0o777)  # others could plant kernels there
    assert toolchain.cache_folder() != folder

"""Turns a kernel's name and arguments into a complete CUDA source and an argument packer.

The struct that a kernel receives is generated from the Python call that launches it, so the two
can't disagree:

    x=View          Array<const bf16, 2, Access::aligned> x;   dtype, rank and alignment compiled in
    x=None          Absent x;
    x=TensorMap     TensorMap x;                               encoded anew for each address
    eps=1e-6        float eps;
    rows=8          i64 rows;
    ITEMS=2         static constexpr int ITEMS = 2;            upper case: known when compiling
    GATE="Silu"     using GATE = Silu;
    x=(View, View)  Array<const bf16, 2, Access::dense> x[2];  also of TensorMaps or of numbers
"""

from __future__ import annotations

import functools
import itertools
import operator
import re
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .tensor_map import MAP_ALIGNMENT, MAP_BYTES, TensorMap
from .tracing import Later, example, now
from .views import CUDA_TYPES, View

PACKAGE = Path(__file__).parent.parent
HEADERS = PACKAGE / "cuda"

_INCLUDE = re.compile(r'#include "(.+)"')

Packer = Callable[[Sequence[int]], bytes]
"""Makes the argument struct from the addresses of a call's buffers."""

Encoder = Callable[[TensorMap], Callable[[int], bytes]]
"""Returns the function that encodes a tensor map, given the address of its first element."""


@dataclass(frozen=True)
class Kernel:
    """An entry point, written `KERNEL(name) { ... }` in a .cu file."""

    path: Path
    name: str


def kernels(beside: str, filename: str) -> Callable[[str], Kernel]:
    """Look up entry points in the file called `filename` next to the module `beside`."""
    return functools.partial(Kernel, Path(beside).with_name(filename))


@dataclass(frozen=True)
class Variant:
    """A kernel with all that is fixed when it is compiled."""

    kernel: Kernel
    members: tuple[str, ...]
    bounds: tuple[int, int]
    """Threads in a block, and blocks that must fit on a multiprocessor."""

    @property
    def symbol(self) -> str:
        return "ck_" + self.kernel.name

    def source(self, first: Path | None = None) -> str:
        """The whole translation unit. Headers in the folder `first` replace ours."""
        members = "".join(f"  {member};\n" for member in self.members)
        return (
            f'{_joined(self.kernel.path, first)}\n#line 1 "arguments"\n'
            f"struct Args {{\n{members}}};\n"
            f"ENTRY({self.symbol}, {self.kernel.name}, {self.bounds[0]}, {self.bounds[1]})\n"
        )


def included_files(path: Path, first: Path | None = None) -> list[Path]:
    """`path` and all that it includes, each after its own includes."""

    def walk(file: Path) -> Iterator[Path]:
        for name in _INCLUDE.findall(file.read_text()):
            folders = filter(None, (first, file.parent, HEADERS))
            yield from walk(next(f / name for f in folders if (f / name).exists()).resolve())
        yield file

    return list(dict.fromkeys(walk(path)))


@functools.cache
def _joined(path: Path, first: Path | None) -> str:
    # CuPy's disk cache does not look at included files, so they go into the string it hashes.
    files = included_files(path, first)
    return "".join(f'#line 1 "{f.name}"\n{_INCLUDE.sub("", f.read_text())}' for f in files)


class Arguments(NamedTuple):
    """The values of an argument struct, but for the addresses."""

    maps: Sequence[TensorMap]
    arrays: Sequence[View]
    numbers: Sequence[Any]
    formats: str
    """Those of `numbers`, for `struct`."""

    def packer(self, encoder: Encoder, later: Later = now) -> Packer:
        # An address, then the bytes up to the next address, and so on.
        formats = [f"{2 * view.ndim}q" for view in self.arrays]
        numbers = [(*view.shape, *view.strides) for view in self.arrays]
        formats[-1], numbers[-1] = formats[-1] + self.formats, (*numbers[-1], *self.numbers)
        rests = [later(_packing(f), *each) for f, each in zip(formats, numbers, strict=True)]
        layout = "".join(f"Q{len(example(rest))}s" for rest in rests)
        if self.maps:  # they come first, and round the struct's size up to their alignment
            padding = -struct.calcsize("=" + layout) % MAP_ALIGNMENT
            layout = f"{MAP_BYTES}s" * len(self.maps) + f"{layout}{padding}x"
        views = [*(each.view for each in self.maps), *self.arrays]
        offsets = [view.offset * view.itemsize for view in views]
        moved = [offset is not example(offset) or offset != 0 for offset in offsets]
        make = _packer(tuple(zip((v.slot for v in views), moved, strict=True)), len(self.maps))
        encoders = [later(_remembering, encoder, each) for each in self.maps]
        return later(make, _packing(layout), *encoders, *rests, *itertools.compress(offsets, moved))


def declare(arguments: Mapping[str, Any]) -> tuple[tuple[str, ...], Arguments]:
    """Return the members of the argument struct, and their values."""
    members, arrays, scalars, formats = [], [], [], ""
    maps: list[TensorMap] = []
    views: list[View] = []
    numbers: list[Any] = []
    for name, given in arguments.items():
        many = given if isinstance(given, tuple) else (given,)
        value = example(many[0])
        if isinstance(given, tuple):
            name += f"[{len(many)}]"
        if name.isupper():
            members.append(_constant(name, given if given is value else operator.index(given)))
        elif isinstance(value, TensorMap):
            members.append(f"TensorMap {name}")
            maps += many
        elif isinstance(value, View):
            views += (own := [view if view.ndim else view[None] for view in many])
            arrays.append(f"{_array_type(own)} {name}")
        elif value is None:
            scalars.append(f"Absent {name}")
            formats += "24x"
        elif isinstance(value, (int, float)) and not isinstance(value, bool):
            whole = isinstance(value, int)
            scalars.append(f"i64 {name}" if whole else f"alignas(8) float {name}")
            formats += f"{len(many)}q" if whole else f"{len(many)}f{len(many) % 2 * 4}x"
            numbers += many
        else:
            raise RuntimeError(f"kernel argument {name} can't be a {type(value).__name__}")
    return (*members, *arrays, *scalars), Arguments(maps, views, numbers, formats)


@functools.lru_cache(maxsize=1024)
def _packing(formats: str) -> Callable[..., bytes]:
    return struct.Struct("=" + formats).pack


@functools.lru_cache(maxsize=1024)  # a weight's maps outlast the row counts
def _remembering(encoder: Encoder, tensor_map: TensorMap) -> Callable[[int], bytes]:
    return functools.lru_cache(maxsize=128)(encoder(tensor_map))


@functools.lru_cache(maxsize=1024)
def _packer(slots: tuple[tuple[int, bool], ...], maps: int) -> Callable[..., Packer]:
    """Written out as one expression, which takes a quarter of a loop's time in every launch.

    The first `maps` of the slots are those of tensor maps.
    """
    names = [f"encode{i}" if i < maps else f"rest{i}" for i in range(len(slots))]
    names += [f"offset{i}" for i, (_, moved) in enumerate(slots) if moved]
    places = (f"addresses[{s:d}]{f' + offset{i}' * moved}" for i, (s, moved) in enumerate(slots))
    fields = (f"encode{i}({at})" if i < maps else f"{at}, rest{i}" for i, at in enumerate(places))
    return eval(f"lambda pack, {', '.join(names)}: lambda addresses: pack({', '.join(fields)})")


def _constant(name: str, value: bool | int | str) -> str:
    if isinstance(value, str):
        return f"using {name} = {CUDA_TYPES.get(value, value)}"
    return f"static constexpr {type(value).__name__} {name} = {str(value).lower()}"


def _array_type(views: Sequence[View]) -> str:
    """One that suits them all."""
    (dtype, rank), *others = {(view.dtype, view.ndim) for view in views}
    if others:
        raise RuntimeError(f"the arrays of one kernel argument differ in dtype or rank: {views}")
    dense, aligned = all(v.dense_rows for v in views), all(v.aligned for v in views)
    access = "aligned" if aligned else "dense" if dense else "strided"
    const = "" if all(view.writable for view in views) else "const "
    return f"Array<{const}{CUDA_TYPES[dtype]}, {rank}, Access::{access}>"

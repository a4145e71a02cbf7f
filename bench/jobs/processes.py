"""A process for each contender: Liger patches whole modules, and first steps need empty caches."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_CACHES = ("CUPY_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
_PRELOADED = ["torch", "torch._dynamo"]
"""No more: transformers imports torchao if it can, which starts CUDA, and no fork survives that."""


class Failed(Exception):
    """Why a contender has no result."""


def _serve(job: str, contender: str, cache: str, pipe: Any) -> None:
    os.setpgrp()  # so that its compilers end with it
    os.environ.update(dict.fromkeys(_CACHES, cache), CUDA_CACHE_DISABLE="1")
    try:
        from bench.suites import BENCHMARKS

        benchmark: Any = BENCHMARKS[job]
        trainee = benchmark.trainee(contender)
        while True:
            pipe.send(getattr(trainee, pipe.recv())())
    except EOFError:
        pass
    except Exception as error:
        print(f"{job}, {contender}:\n{traceback.format_exc(-6)}", file=sys.stderr, flush=True)
        pipe.send(Failed(f"{type(error).__name__}: {error}".splitlines()[0][:160]))


class Process:
    def __init__(self, job: str, contender: str) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self._cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(job, contender, self._cache.name, theirs)
        )
        self._process.start()
        theirs.close()

    def ask(self, method: str, seconds: float | None) -> Any:
        """Call a method of the process's `Trainee`. A failure ends the process."""
        with suppress(OSError):  # it has ended, and may have left the reason
            self._pipe.send(method)
        try:
            answered = self._pipe.poll(seconds)
            answer = self._pipe.recv() if answered else Failed(f"not done after {seconds:g} s")
        except (EOFError, OSError):
            answer = Failed("its process died")
        if isinstance(answer, Failed):
            self.close()
            raise answer
        return answer

    def close(self) -> None:
        if self._process.pid and self._process.is_alive():
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
        self._process.join()
        self._cache.cleanup()


class Room:
    """The card's memory, shared out. Whoever is alone may have any amount."""

    def __init__(self, size: float) -> None:
        self._size, self._used, self._changed = size, 0.0, threading.Condition()

    @contextmanager
    def taking(self, size: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._used or self._used + size <= self._size)
            self._used += size
        try:
            yield
        finally:
            with self._changed:
                self._used -= size
                self._changed.notify_all()

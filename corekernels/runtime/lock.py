"""The library's lock. A fork waits for it, so a child never finds it taken or work half done."""

# Fork hooks run last first. An import under our lock may need logging's, so ours must be later.
import logging  # noqa: F401
import os
import threading

LOCK = threading.RLock()

if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )

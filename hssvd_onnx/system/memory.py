"""Handing freed memory back to the system. glibc keeps what each thread has freed, which soon doubles our peak."""

import ctypes
import platform
import time

_PAUSE = 1.0
_trim = ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else None
_last = 0.0


def release() -> None:
    """At most once a second, since the pages that are needed again have to be faulted back in."""
    global _last
    if _trim and time.monotonic() > _last + _PAUSE:
        _trim(0)
        _last = time.monotonic()

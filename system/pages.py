"""Host memory that a backend keeps mapped between calls."""

import contextlib
import mmap
import sys


def map_pages(size: int) -> mmap.mmap:
    """In huge pages where the system has them."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages

"""Keeps what outlives a block out of ComfyUI's record of that block's allocations.

With dynamic VRAM, newer ComfyUI replays each block's allocations, and expects all of them to be freed by its end.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from typing import Any


class _Pause(threading.local):
    """The library keeps one flag and no count, so a resume would also end a pause that someone else began."""

    is_on = False
    is_kilns = False


_pause = _Pause()


@functools.cache
def _follow_pauses(graph_class: Any) -> None:
    pause, resume = graph_class.pause, graph_class.resume

    @functools.wraps(pause)
    def noting_pause(graph: Any, *args: Any, **kwargs: Any) -> None:
        pause(graph, *args, **kwargs)
        _pause.is_on = True

    @functools.wraps(resume)
    def noting_resume(graph: Any, *args: Any, **kwargs: Any) -> None:
        resume(graph, *args, **kwargs)
        _pause.is_on = False
        if _pause.is_kilns:
            noting_pause(graph)

    graph_class.pause, graph_class.resume = noting_pause, noting_resume


def follow_allocation_record() -> None:
    """Call it before each step, while nobody has paused the record."""
    if (library := sys.modules.get("comfy_aimdo.malloc_graph")) is not None:
        _follow_pauses(library.MallocGraph)
        _pause.is_on = False


@contextlib.contextmanager
def outside_allocation_record() -> Iterator[None]:
    paused = getattr(sys.modules.get("comfy.model_prefetch"), "pause_malloc_graph", None)
    if paused is None or _pause.is_kilns:
        yield
        return
    with contextlib.nullcontext() if _pause.is_on else paused():
        _pause.is_kilns = True
        try:
            yield
        finally:
            _pause.is_kilns = False

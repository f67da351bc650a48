"""A stand-in for CUDA graphs. Like a real one, it computes nothing while it records, and replays on fixed memory."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._work = []

    def capture_begin(self, pool, capture_error_mode):
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def replay(self):
        for func, args, kwargs, result in self._work:
            fresh = func(*args, **kwargs)
            if result is not None:
                for fixed, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                    fixed.copy_(new)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.is_view:
            return func(*args, **(kwargs or {}))
        if func._schema.is_mutable:
            self._work.append((func, args, kwargs or {}, None))
            return args[0] if func._schema.returns else None
        result = func(*args, **(kwargs or {}))
        assert isinstance(result, torch.Tensor), "waiting for the device in a recording may abort the process"
        self._work.append((func, args, kwargs or {}, result))
        return result.fill_(torch.nan)


class _WaitsAreErrors(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.Tag.data_dependent_output in func.tags:
            raise RuntimeError("called a synchronizing CUDA operation")
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def recordable():
    mode = contextlib.ExitStack()
    with mock.patch.multiple(
        torch.cuda,
        CUDAGraph=Recording,
        Stream=mock.Mock(),
        current_stream=mock.Mock(),
        stream=contextlib.nullcontext,
        synchronize=mock.Mock(),
        graph_pool_handle=object,
        get_sync_debug_mode=lambda: 0,
        set_sync_debug_mode=lambda new: mode.enter_context(_WaitsAreErrors()) if new else mode.close(),
    ):
        yield

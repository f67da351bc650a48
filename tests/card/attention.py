"""torch's three CUDA attention kernels, and the clock that times them. A test sets how each one behaves."""

import contextlib
import sys
from functools import partial

import pytest
import torch
from torch.backends import cuda

NAMES = "flash", "cudnn", "efficient"


class AttentionKernels:
    def __init__(self, patch, synchronize):
        self.milliseconds = dict.fromkeys(NAMES, 1.0)
        self.effects = {}
        """By a kernel's name, a function of its result."""
        self.calls = []
        self._now = 0.0
        for name in NAMES:
            patch.setattr(torch, f"_scaled_dot_product_{name}_attention", partial(self._attend, name))
            patch.setattr(cuda, f"can_use_{name}_attention", partial(_can_use, name))
        patch.setattr(torch.cuda, "Event", lambda **_: _Event(lambda: self._now, synchronize))

    def _attend(self, name, q, k, v, *_, scale):
        self.calls.append(name)
        self._now += self.milliseconds[name]
        result = torch.ops.aten.scaled_dot_product_attention(q, k, v, scale=scale)
        return (self.effects[name](result) if name in self.effects else result,)


def _can_use(name, call):
    is_enabled = getattr(cuda, f"{name.replace('efficient', 'mem_efficient')}_sdp_enabled")()
    return is_enabled and (name == "efficient" or call.query.dtype != torch.float32)


class _Event:
    def __init__(self, clock, synchronize):
        self._clock, self.synchronize = clock, synchronize

    def record(self, *_):
        self._time = self._clock()

    def elapsed_time(self, end):
        return end._time - self._time


@contextlib.contextmanager
def pytorch_attention():
    """ComfyUI's choice on an NVIDIA card. Here it was imported for the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        if attention := sys.modules.get("comfy.ldm.modules.attention"):
            for name, module in list(sys.modules.items()):
                chosen = vars(module).get("optimized_attention") if name.startswith("comfy.") else None
                if chosen is attention.attention_sub_quad:
                    patch.setattr(module, "optimized_attention", attention.attention_pytorch)
        yield

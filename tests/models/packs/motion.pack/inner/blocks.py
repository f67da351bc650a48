import comfy.ops
import torch
from comfy.ldm.modules import attention
from einops import rearrange

TUNING = {"gain": 1.0}


class Motion(torch.nn.Module):
    def __init__(self, width, gain):
        super().__init__()
        self.attend, self.gain = attention.optimized_attention, gain
        self.to_qkv = comfy.ops.manual_cast.Linear(width, 3 * width, bias=False)
        self.to_qkv.weight = torch.nn.Parameter(torch.randn(3 * width, width) / width**0.5)

    def mixed(self, x):
        q, k, v = self.to_qkv(rearrange(x, "b (f t) c -> (b t) f c", f=2)).chunk(3, -1)
        return rearrange(self.attend(q, k, v, 4), "(b t) f c -> b (f t) c", b=x.shape[0])

    def forward(self, x, **_):
        return x + self.gain * self.mixed(x)


class ReadsItsPack(Motion):
    def __init__(self, width, gain):
        super().__init__(width, 1.0)
        TUNING["gain"] = gain

    def forward(self, x, **_):
        return x + TUNING["gain"] * self.mixed(x)


class KeepsAList(Motion):
    def __init__(self, width, gain):
        super().__init__(width, gain)
        self.seen = []

    def forward(self, x, **_):
        self.seen[:] = [len(self.seen) % 2] * (1 - len(self.seen))
        return x + self.gain * len(self.seen) * self.mixed(x)

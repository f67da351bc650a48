"""A whole model that is as small as Kiln compiles. `comfy` is a namespace package, so this file counts as its own."""

import comfy.ops
import torch
from torch import nn
from torch.nn import functional

ops = comfy.ops.manual_cast
WIDTH = 256
OFFSET = 0.5


def squash(x):
    return torch.tanh(x)


def embed(time):
    return torch.cos(time * torch.arange(WIDTH)) * OFFSET


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.gain = ops.Linear(WIDTH, WIDTH), ops.Linear(WIDTH, WIDTH), 1.0

    @property
    def shift(self):
        return 0.25

    @classmethod
    def activate(cls, x):
        return functional.silu(x)

    @torch.no_grad()
    def finish(self, x, power=1):
        return squash(x) ** power

    def forward(self, x):
        return self.finish(self.down(self.activate(self.up(x)) + self.shift)) * self.gain


class OtherMixer(Mixer):
    def forward(self, x):
        return super().forward(x.flip(-1))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mixer = ops.LayerNorm(WIDTH), Mixer()

    def forward(self, x, transformer_options):
        return x.add_(self.mixer(self.norm(x)))


class Head(nn.Module):
    """It is too light to be compiled, so its ops are on the tape of a replayed step."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.gain = ops.Linear(WIDTH, 8), ops.Linear(WIDTH, 8), 1.0

    def forward(self, x):
        return (self.first(x) + functional.silu(self.second(x))) * self.gain


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(3)), Head()

    def forward(self, x, time, transformer_options):
        x = x + embed(time)
        for block in self.blocks:
            x = block(x, transformer_options)
        return self.head(x)

"""Blocks in the styles of ComfyUI's newest models. `comfy` is a namespace package, so this file counts as its own."""

import functools

import comfy.ops
import comfy.quant_ops
import torch
from comfy.ldm.modules import attention
from torch import nn

Linear = comfy.ops.manual_cast.Linear
WIDTH, HEADS = 256, 4


def with_layers_choice(kernel):
    """What ComfyUI's `wrap_attn` does from 0.37 on, and an argument that no version has."""

    @functools.wraps(kernel)
    def choosing(*args, preferred_attention=None, gain=1.0, **kwargs):
        return gain * (getattr(preferred_attention, "function", None) or kernel)(*args, **kwargs)

    return choosing


STOCK_ATTENTION = attention.optimized_attention
optimized_attention = attention.optimized_attention = with_layers_choice(STOCK_ATTENTION)


class AttentionChoice(nn.Module):
    function = None


class Attention(nn.Module):
    def __init__(self, **keywords):
        super().__init__()
        self.qkv, self.choice, self.keywords = Linear(WIDTH, 3 * WIDTH), AttentionChoice(), keywords

    def forward(self, x, transformer_options=None):
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        return x + optimized_attention(q, k, v, HEADS, preferred_attention=self.choice, **self.keywords)


class Timestep:
    __slots__ = ("data", "repeats")

    def __init__(self, data, repeats):
        self.data, self.repeats = data, repeats

    def expand(self):
        return self.data[:, None].expand(-1, self.repeats, -1).flatten(0, 1)


class Processor:
    gain = 1.5

    def __call__(self, block, x):
        return block.layer(x) * self.gain


def masking(text_length):
    def mask(x):
        return torch.cat([x[:text_length].tanh(), x[text_length:]])

    return mask


class Packed(nn.Module):
    """Its activations are [tokens, width], and all that it is handed follows the size."""

    def __init__(self):
        super().__init__()
        self.layer, self.processor = Linear(WIDTH, WIDTH), Processor()

    def forward(self, x, timestep, segments, mask):
        hidden = mask(self.processor(self, x + timestep.expand()))
        for start, stop, row in segments:
            x[start:stop].addcmul_(hidden[start:stop], timestep.data[row])
        return x, 2 * timestep.data.shape[0] + timestep.repeats


class Switched(nn.Module):
    is_doubled = False

    def __init__(self):
        super().__init__()
        self.layer, self.unread = Linear(WIDTH, WIDTH), 1

    def forward(self, x, transformer_options):
        x = self.layer(x) * (2 if self.is_doubled else 1) + getattr(self, "shift", 0)
        return -x if transformer_options.get("negate") is True else x


class SeveralPrecisions(nn.Module):
    """One layer computes in fp64 among fp32 ones, and another's weight is read as it is stored."""

    def __init__(self):
        super().__init__()
        self.layer, self.island, self.gain = Linear(WIDTH, WIDTH), Linear(WIDTH, WIDTH).double(), Linear(1, WIDTH)

    def forward(self, x):
        return self.island(self.layer(x).double()).float() * self.gain.weight[:, 0]


class Kitchen(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Linear(WIDTH, WIDTH)

    def forward(self, x):
        packed, scale = comfy.quant_ops.ck.quantize_int8_rowwise(x)
        return self.layer(packed * scale)


class RoundsItsFrequencies(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Linear(WIDTH, WIDTH)

    def forward(self, x, timestep):
        frequencies = torch.exp(torch.arange(WIDTH) / -30).to(timestep.dtype)
        return self.layer(torch.sin(100 * timestep[:, None].float() * frequencies).to(x.dtype))


class Memo:
    def __init__(self):
        self.values = {}

    def __call__(self, key, value):
        if key not in self.values:
            self.values[key] = value
        return self.values[key]


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Linear(WIDTH, WIDTH)

    def forward(self, x, memo):
        return self.layer(memo("first", x))


class ReadsValues(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.layer(x if x.sum() > 0 else -x)


class Imports(ReadsValues):
    def forward(self, x):
        import only_the_server_has_it  # noqa: F401

        return self.layer(x)


class ChoosesByItsWeight(nn.Module):
    """As newer ComfyUI chooses a product or an attention. Each answer gives another result."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        weight = self.layer.weight
        if not isinstance(weight, comfy.quant_ops.QuantizedTensor):
            return self.layer(x) + getattr(self.layer, "_full_precision_mm", False)
        is_int8 = weight._layout_cls == "TensorWiseINT8Layout" and not weight._params.transposed
        return comfy.ops.linear_input_act(self.layer, x, "gelu_tanh") + (2 if is_int8 else 3)

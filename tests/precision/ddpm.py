"""The UNet of Ho, Jain and Abbeel's DDPM for CIFAR-10, as blocks that take their weights as inputs, and DDIM."""

import torch
from torch.nn import functional

from comfyui_kiln.backends.ops.attention import as_sdpa, attention

REPOSITORY, WEIGHTS_FILE = "google/ddpm-cifar10-32", "diffusion_pytorch_model.safetensors"
LEVELS, TIMESTEPS = 4, 1000
SIGNAL = torch.cumprod(1 - torch.linspace(1e-4, 0.02, TIMESTEPS), 0)
"""The share of each timestep's variance that is picture."""

_RESIDUAL_LAYERS = ("norm1", "conv1", "time_emb_proj", "norm2", "conv2", "conv_shortcut")
_ATTENTION_LAYERS = ("group_norm", "query", "key", "value", "proj_attn")


def _normalised(image, gain, shift):
    return functional.group_norm(image, 32, gain, shift, 1e-6)


def _attend(image, *weights):
    tokens = _normalised(image, *weights[:2]).flatten(2).transpose(1, 2)
    q, k, v = (functional.linear(tokens, *weights[start : start + 2])[:, None] for start in (2, 4, 6))
    attended = (attention if torch.compiler.is_exporting() else as_sdpa)(q, k, v, None, None, False).flatten(2)
    return image + functional.linear(attended, *weights[8:]).transpose(1, 2).reshape(image.shape)


class UNet:
    """`run(block, activations, weights)` computes each block. The first and last layers stay outside, in fp32."""

    def __init__(self, weights, run):
        self._weights, self._run = weights, run

    def __call__(self, image, timestep):
        angles = timestep * 10000 ** -torch.linspace(0, 1, 64)
        time = torch.cat([angles.sin(), angles.cos()]).expand(len(image), -1)
        time = functional.silu(functional.linear(time, *self._of("time_embedding.linear_1")))
        time = functional.silu(functional.linear(time, *self._of("time_embedding.linear_2")))

        skips = [image := functional.conv2d(image, *self._of("conv_in"), padding=1)]
        for level in range(LEVELS):
            for index in range(2):
                skips.append(image := self._stage(f"down_blocks.{level}", index, image, time))
            if weights := self._of(f"down_blocks.{level}.downsamplers.0.conv"):
                skips.append(image := self._run(self._shrink, [image], weights))
        for index in range(2):
            image = self._stage("mid_block", index, image, time)
        for level in range(LEVELS):
            for index in range(3):
                image = self._stage(f"up_blocks.{level}", index, torch.cat([image, skips.pop()], 1), time)
            if weights := self._of(f"up_blocks.{level}.upsamplers.0.conv"):
                image = self._run(self._enlarge, [image], weights)
        image = functional.silu(_normalised(image, *self._of("conv_norm_out")))
        return functional.conv2d(image, *self._of("conv_out"), padding=1)

    def _of(self, *layers):
        names = (f"{layer}.{part}" for layer in layers for part in ("weight", "bias"))
        return [self._weights[name] for name in names if name in self._weights]

    def _stage(self, level, index, image, time):
        weights = self._of(*(f"{level}.resnets.{index}.{layer}" for layer in _RESIDUAL_LAYERS))
        image = self._run(self._residual, [image, time], weights)
        weights = self._of(*(f"{level}.attentions.{index}.{layer}" for layer in _ATTENTION_LAYERS))
        return self._run(_attend, [image], weights) if weights else image

    def _residual(self, image, time, *weights):
        change = functional.conv2d(functional.silu(_normalised(image, *weights[:2])), *weights[2:4], padding=1)
        change = change + functional.linear(time, *weights[4:6])[:, :, None, None]
        change = functional.conv2d(functional.silu(_normalised(change, *weights[6:8])), *weights[8:10], padding=1)
        return change + (functional.conv2d(image, *weights[10:]) if weights[10:] else image)

    def _shrink(self, image, *weights):
        return functional.conv2d(functional.pad(image, (0, 1, 0, 1)), *weights, stride=2)

    def _enlarge(self, image, *weights):
        return functional.conv2d(functional.interpolate(image, scale_factor=2), *weights, padding=1)


def sample(unet, image, steps):
    """DDIM without added noise. Pixels lie between -1 and 1."""
    timesteps = range(0, TIMESTEPS, TIMESTEPS // steps)[::-1]
    for timestep, signal_next in zip(timesteps, [*SIGNAL[list(timesteps[1:])], torch.tensor(1.0)], strict=True):
        noise, signal = unet(image, timestep), SIGNAL[timestep]
        picture = ((image - (1 - signal).sqrt() * noise) / signal.sqrt()).clamp(-1, 1)
        image = signal_next.sqrt() * picture + (1 - signal_next).sqrt() * noise
    return image

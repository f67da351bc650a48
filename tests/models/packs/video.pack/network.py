import torch
from torch import nn


class Norm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x)


class Mix(nn.Linear):
    """It applies its LoRA at each call, in a way that Kiln cannot take apart."""

    strength = 0.0

    def forward(self, x):
        return x @ (self.weight + self.strength * self.weight.T).T + self.bias


class VideoBlock(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.norm, self.mix = Norm(256), Mix(256, 256, dtype=dtype)

    def forward(self, x, seq_lens, current_step):
        x += self.mix(self.norm(x.to(self.norm.weight.dtype)).to(x.dtype)).tanh()
        return x, None


class Network(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.dtype, self.blocks = dtype, nn.ModuleList(VideoBlock(dtype) for _ in range(2))

    def forward(self, x, current_step):
        # As a step cache does, so that a step which ran twice would show.
        self.calls += 1
        x = torch.stack(x).to(self.dtype)
        for block in self.blocks[: 1 if self.skips and current_step % 2 == 0 < current_step else None]:
            x, _ = block(x, seq_lens=torch.tensor([x.shape[1]]), current_step=torch.tensor(current_step))
        return x[0].float() / self.calls


class Holder(nn.Module):
    def __init__(self, network, pipeline):
        super().__init__()
        self.diffusion_model, self.pipeline = network, pipeline

"""The tensors of Stable Diffusion's UNet and of its ControlNet."""

from dataclasses import dataclass
from itertools import pairwise

from .layers import Layout, convolution, linear, norm

BASE_WIDTH = 320
TIME_WIDTH = 4 * BASE_WIDTH
LATENT_CHANNELS = 4
HINT_WIDTHS = (3, 16, 16, 32, 32, 96, 96, 256, BASE_WIDTH)


@dataclass(frozen=True)
class Level:
    """One resolution. `down` and `up` hold the number of transformer blocks after each ResBlock."""

    width: int
    down: tuple[int, ...]
    up: tuple[int, ...]


@dataclass(frozen=True)
class UNet:
    levels: tuple[Level, ...]
    middle_depth: int
    context_width: int
    # SDXL and Lotus have a label embedding.
    label_width: int = 0
    # SD 1.5 has convolutions there.
    linear_projections: bool = False

    def layout(self) -> Layout:
        layout, skip_widths = self._encoder()
        width = skip_widths[-1]
        index = 0
        for level in reversed(self.levels):
            for position, depth in enumerate(level.up, start=1):
                name = f"output_blocks.{index}"
                layout |= self._stage(name, width + skip_widths.pop(), level.width, depth)
                width = level.width
                if position == len(level.up) and skip_widths:
                    layout |= convolution(f"{name}.{2 if depth else 1}.conv", width, width, 3)
                index += 1
        return layout | norm("out.0", width) | convolution("out.2", width, LATENT_CHANNELS, 3, gain=1.5)

    def controlnet_layout(self) -> Layout:
        layout, skip_widths = self._encoder()
        for index, (inputs, outputs) in enumerate(pairwise(HINT_WIDTHS)):
            # The gain makes up for the SiLU between these layers, or the hint would fade away.
            layout |= convolution(f"input_hint_block.{2 * index}", inputs, outputs, 3, gain=1.6)
        for index, width in enumerate(skip_widths):
            layout |= convolution(f"zero_convs.{index}.0", width, width, 1, gain=0.3)
        return layout | convolution("middle_block_out.0", skip_widths[-1], skip_widths[-1], 1, gain=0.3)

    def _encoder(self) -> tuple[Layout, list[int]]:
        """Everything up to the middle block, and the width of each skip connection."""
        layout = linear("time_embed.0", BASE_WIDTH, TIME_WIDTH) | linear("time_embed.2", TIME_WIDTH, TIME_WIDTH)
        if self.label_width:
            layout |= linear("label_emb.0.0", self.label_width, TIME_WIDTH)
            layout |= linear("label_emb.0.2", TIME_WIDTH, TIME_WIDTH)
        layout |= convolution("input_blocks.0.0", LATENT_CHANNELS, BASE_WIDTH, 3)
        widths = [BASE_WIDTH]
        for index, level in enumerate(self.levels):
            if index:
                layout |= convolution(f"input_blocks.{len(widths)}.0.op", widths[-1], widths[-1], 3)
                widths.append(widths[-1])
            for depth in level.down:
                layout |= self._stage(f"input_blocks.{len(widths)}", widths[-1], level.width, depth)
                widths.append(level.width)
        layout |= self._stage("middle_block", widths[-1], widths[-1], self.middle_depth)
        if self.middle_depth:
            layout |= _res_block("middle_block.2", widths[-1], widths[-1])
        return layout, widths

    def _stage(self, name: str, inputs: int, width: int, depth: int) -> Layout:
        layout = _res_block(f"{name}.0", inputs, width)
        if depth:
            kernel = () if self.linear_projections else (1, 1)
            layout |= norm(f"{name}.1.norm", width)
            layout |= linear(f"{name}.1.proj_in", width, width, kernel=kernel)
            layout |= linear(f"{name}.1.proj_out", width, width, kernel=kernel, gain=0.5)
        for index in range(depth):
            layout |= _transformer_block(f"{name}.1.transformer_blocks.{index}", width, self.context_width)
        return layout


def _res_block(name: str, inputs: int, outputs: int) -> Layout:
    layout = norm(f"{name}.in_layers.0", inputs) | convolution(f"{name}.in_layers.2", inputs, outputs, 3)
    layout |= linear(f"{name}.emb_layers.1", TIME_WIDTH, outputs)
    layout |= norm(f"{name}.out_layers.0", outputs) | convolution(f"{name}.out_layers.3", outputs, outputs, 3)
    if inputs != outputs:
        layout |= convolution(f"{name}.skip_connection", inputs, outputs, 1)
    return layout


def _transformer_block(name: str, width: int, context_width: int) -> Layout:
    layout = norm(f"{name}.norm1", width) | norm(f"{name}.norm2", width) | norm(f"{name}.norm3", width)
    for attention, source_width in ((f"{name}.attn1", width), (f"{name}.attn2", context_width)):
        # Larger queries sharpen the softmax. A flat one averages its values away, and would hide a wrong attention.
        layout |= linear(f"{attention}.to_q", width, width, gain=2.0, bias=False)
        layout |= linear(f"{attention}.to_k", source_width, width, bias=False)
        layout |= linear(f"{attention}.to_v", source_width, width, bias=False)
        layout |= linear(f"{attention}.to_out.0", width, width)
    return layout | linear(f"{name}.ff.net.0.proj", width, 8 * width) | linear(f"{name}.ff.net.2", 4 * width, width)

"""The tensors of Flux."""

from dataclasses import dataclass

from .layers import Layout, RandomTensor, linear

# ComfyUI 0.3.75 assumes 24 heads of 128 channels whatever the file holds, so only the depth can shrink.
WIDTH = 3072
HEAD_WIDTH = 128
PATCH_WIDTH = 64
TIME_WIDTH = 256
POOLED_WIDTH = 768


@dataclass(frozen=True)
class Flux:
    double_blocks: int
    single_blocks: int
    context_width: int = 4096

    def layout(self) -> Layout:
        layout = linear("img_in", PATCH_WIDTH, WIDTH) | linear("txt_in", self.context_width, WIDTH)
        for name, inputs in (("time_in", TIME_WIDTH), ("guidance_in", TIME_WIDTH), ("vector_in", POOLED_WIDTH)):
            layout |= linear(f"{name}.in_layer", inputs, WIDTH) | linear(f"{name}.out_layer", WIDTH, WIDTH)
        for index in range(self.double_blocks):
            layout |= _stream(f"double_blocks.{index}.img") | _stream(f"double_blocks.{index}.txt")
        for index in range(self.single_blocks):
            layout |= _single_block(f"single_blocks.{index}")
        layout |= linear("final_layer.adaLN_modulation.1", WIDTH, 2 * WIDTH)
        return layout | linear("final_layer.linear", WIDTH, PATCH_WIDTH)


def _stream(name: str) -> Layout:
    return {
        **linear(f"{name}_mod.lin", WIDTH, 6 * WIDTH),
        **linear(f"{name}_attn.qkv", WIDTH, 3 * WIDTH),
        **_query_key_norm(f"{name}_attn.norm"),
        **linear(f"{name}_attn.proj", WIDTH, WIDTH),
        **linear(f"{name}_mlp.0", WIDTH, 4 * WIDTH),
        **linear(f"{name}_mlp.2", 4 * WIDTH, WIDTH),
    }


def _single_block(name: str) -> Layout:
    return {
        **linear(f"{name}.modulation.lin", WIDTH, 3 * WIDTH),
        **linear(f"{name}.linear1", WIDTH, 7 * WIDTH),
        **_query_key_norm(f"{name}.norm"),
        **linear(f"{name}.linear2", 5 * WIDTH, WIDTH),
    }


def _query_key_norm(name: str) -> Layout:
    # Above 1 to sharpen the softmax: a flat one would hide a wrong attention.
    scale = RandomTensor((HEAD_WIDTH,), 0.1, mean=1.4)
    return {f"{name}.query_norm.scale": scale, f"{name}.key_norm.scale": scale}

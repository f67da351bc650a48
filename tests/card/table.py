"""Blocks at the sizes of real models. `python tests/card/table.py` prints their counts, as docs/gpu.md shows them."""

import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch


def _image(channels, side, dtype=torch.float16, **others):
    return {"channels": channels, "height": side, "width": side, "dtype": dtype, **others}


def _tokens(channels, tokens, words):
    return {"channels": channels, "heads": channels // 128, "tokens": tokens, "words": words, "dtype": torch.bfloat16}


CASES = {
    "SD 1.5 ResBlock, 2×640×64×64 to 320": ("unet_res", _image(640, 64, out_channels=320), "pointwise"),
    "SD 1.5 ResBlock, 2×1280×16×16": ("unet_res", _image(1280, 16, out_channels=1280), "patches"),
    "SD 1.5 transformer, 2×320×64×64": ("unet_transformer", _image(320, 64, heads=8, context=768), None),
    "Flux double block, 1024 + 256 tokens": ("flux", _tokens(3072, 1024, 256), None),
    "Flux double block, `precision=int8`": ("flux", _tokens(3072, 1024, 256), None),
    "Wan 1.3B block, 4096 + 512 tokens": ("wan", _tokens(1536, 4096, 512), None),
    "VAE block, 1×128×512×512": ("vae", _image(128, 512, torch.bfloat16, out_channels=128), "group_norm"),
    "VAE block, 1×512×96×96 to 256, any size": (
        "vae",
        _image(512, 96, torch.bfloat16, out_channels=256, varying=((2, 3),)),
        "channels_last",
    ),
    "ESRGAN block, 1×64×512×512": ("esrgan", _image(64, 512, torch.float32), "joined_channels"),
}
"""A function of `card.blocks`, its arguments, and the rewrite whose gain the case shows."""


def measure(case):
    """The counts of eager, of the artifact, and of the artifact without the case's rewrite."""
    from card import blocks
    from card.device import Card
    from comfyui_kiln.backends.ops import int8_choice

    kind, sizes, rewrite = CASES[case]
    block = replace(getattr(blocks, kind)(**sizes), precision="int8" if "int8" in case else "model")
    with Card("sm_89", computes=False) as card, mock.patch.object(int8_choice, "kitchen_product", lambda: None):
        without = rewrite and card.steady_counts(block, [f"rewrite.{rewrite}=false"])
        return card.run(block.eager, block.tensors)[1], card.steady_counts(block), without


def main():
    print("| Block | Launches | Allocations | Queries | Waits | MB moved | MB without a rewrite |\n|" + "---|" * 7)
    for case, (_, _, rewrite) in CASES.items():
        eager, kiln, without = measure(case)
        counts = "launches", "allocations", "driver_queries", "synchronisations"
        cells = [f"{getattr(eager, count)} → {getattr(kiln, count)}" for count in counts]
        cells.append(f"{eager.bytes_moved / 1e6:.0f} → {kiln.bytes_moved / 1e6:.0f}")
        cells.append(f"`{rewrite}`: {without.bytes_moved / 1e6:.0f}" if rewrite else "")
        print(f"| {case} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    tests = Path(__file__).resolve().parents[1]
    sys.path[:1] = str(tests), str(tests.parent / "scripts")
    from support.pack import import_pack

    import_pack()
    main()

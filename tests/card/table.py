"""Prints the counts that docs/gpu.md shows: python tests/card/table.py"""

import sys
from pathlib import Path

import torch


def row(name, block):
    from card.device import Card

    with Card("sm_89", computes=False) as card:
        sides = card.run(block.eager, block.tensors)[1], card.steady_counts(block)
    counts = ("launches", "allocations", "driver_queries", "synchronisations")
    cells = [[getattr(side, count) for side in sides] for count in counts]
    cells.append([round(side.bytes_moved / 1e6) for side in sides])
    return f"| {name} | {' | '.join(f'{eager} → {kiln}' for eager, kiln in cells)} |"


def main():
    from support.pack import import_pack

    import_pack()
    from card import blocks

    fp16, bf16 = {"dtype": torch.float16}, {"dtype": torch.bfloat16}
    cases = {
        "SD 1.5 ResBlock, 2×320×64×64": (blocks.unet_res, _image(320, 64, out_channels=320) | fp16),
        "SD 1.5 ResBlock, 2×1280×16×16": (blocks.unet_res, _image(1280, 16, out_channels=1280) | fp16),
        "SD 1.5 transformer, 2×320×64×64": (blocks.unet_transformer, _image(320, 64, heads=8, context=768) | fp16),
        "Flux double block, 1024 + 256 tokens": (blocks.flux, _tokens(3072, 1024, 256) | bf16),
        "Wan block of width 1536, 4096 tokens": (blocks.wan, _tokens(1536, 4096, 512) | bf16),
        "VAE ResnetBlock, 1×128×512×512": (blocks.vae, _image(128, 512, out_channels=128) | bf16),
    }
    print("| Block | Launches | Allocations | Driver queries | Synchronisations | MB moved |\n|" + "---|" * 6)
    for name, (make, sizes) in cases.items():
        print(row(name, make(**sizes)), flush=True)


def _image(channels, side, **others):
    return {"channels": channels, "height": side, "width": side, **others}


def _tokens(channels, tokens, words):
    return {"channels": channels, "heads": channels // 128, "tokens": tokens, "words": words}


if __name__ == "__main__":
    tests = Path(__file__).resolve().parents[1]
    sys.path[:1] = str(tests), str(tests.parent / "scripts")
    main()

"""Unpacks GGUF's block formats with ops that a compiler fuses into one kernel. It works in fp16, as the loader does."""

import torch

BLOCKS = {"Q8_0": (32, 34), "Q4_0": (32, 18), "Q4_K": (256, 144), "Q5_K": (256, 176), "Q6_K": (256, 210)}
"""By a format's name, the weights and the bytes in one block."""


def _half_at(blocks: torch.Tensor, offset: int) -> torch.Tensor:
    low, high = (blocks[:, at : at + 1].to(torch.int16) for at in (offset, offset + 1))
    return (low | (high << 8)).view(torch.float16)


def _fields(packed: torch.Tensor, run: int, bits: int) -> torch.Tensor:
    """Each run of bytes holds several runs of numbers: the first in its lowest bits, and so on."""
    shifts = (torch.arange(8 // bits, device=packed.device) * bits).to(torch.uint8)
    return ((torch.unflatten(packed, 1, (-1, 1, run)) >> shifts[:, None]) & ((1 << bits) - 1)).flatten(1)


def _six_bits(blocks: torch.Tensor, is_offset: bool) -> torch.Tensor:
    """Eight scales and eight offsets share twelve bytes. The last four of each borrow the top bits of the first."""
    own, shared = blocks[:, None, 4 + 4 * is_offset : 8 + 4 * is_offset], blocks[:, None, 12:16]
    is_early = torch.arange(2, device=blocks.device)[:, None] == 0
    return torch.where(is_early, own & 63, ((shared >> 4 * is_offset) & 15) | ((own >> 6) << 4)).flatten(1)


def _with_offsets(blocks: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
    scales, offsets = _half_at(blocks, 0) * _six_bits(blocks, False), _half_at(blocks, 2) * _six_bits(blocks, True)
    return scales[..., None] * numbers.reshape(-1, 8, 32) - offsets[..., None]


def _unpack_blocks(blocks: torch.Tensor, name: str) -> torch.Tensor:
    if name == "Q8_0":
        return _half_at(blocks, 0) * blocks[:, 2:].to(torch.int8)
    if name == "Q4_0":
        return _half_at(blocks, 0) * (_fields(blocks[:, 2:], 16, 4).to(torch.int8) - 8)
    if name == "Q4_K":
        return _with_offsets(blocks, _fields(blocks[:, 16:], 32, 4))
    if name == "Q5_K":
        return _with_offsets(blocks, _fields(blocks[:, 48:], 32, 4) | (_fields(blocks[:, 16:48], 32, 1) << 4))
    numbers = _fields(blocks[:, :128], 64, 4) | (_fields(blocks[:, 128:192], 32, 2) << 4)
    scales = _half_at(blocks, 208) * blocks[:, 192:208].to(torch.int8)
    return scales[..., None] * (numbers.to(torch.int8) - 32).reshape(-1, 16, 16)


def unpack(rows: torch.Tensor, name: str) -> torch.Tensor:
    """From the bytes of each of a weight's rows to its values."""
    return _unpack_blocks(rows.reshape(-1, BLOCKS[name][1]), name).reshape(rows.shape[0], -1)

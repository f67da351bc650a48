"""The register tile that every kernel spends its time in."""

from collections.abc import Callable, Sequence

import torch

from .writer import Buffer, Expression, Index, Writer, vector

ROWS = 6
_HAS_AVX512 = bool(torch.cpu.get_capabilities().get("avx512_f"))
LANES = 64 if _HAS_AVX512 else 16
"""ROWS sums of LANES values fill three quarters of the registers with AVX-512, AVX2 and NEON alike."""
SQUARE = 16 if _HAS_AVX512 else 8
"""The side of a block that is transposed in registers."""


def accumulate(
    code: Writer, sums: Sequence[str], depth: Index, panel: Buffer, factor: Callable[[int, Expression], str]
) -> list[str]:
    """sums[row] += factor(row, step) * panel[step], for each step below `depth`."""
    with code.loop(depth, carried=sums, lanes=LANES) as loop:
        column = code.load(panel, loop.index, 0, lanes=LANES)
        loop.values = [
            code.arithmetic("vector.fma", LANES, code.broadcast(factor(row, loop.index), LANES), column, total)
            for row, total in enumerate(loop.values)
        ]
    return loop.values


def transposed(code: Writer, rows: Sequence[str]) -> Sequence[str]:
    """Interleaving the upper and the lower half of SQUARE rows, log2(SQUARE) times over, transposes them."""
    half = SQUARE // 2
    orders = [[start + lane // 2 + lane % 2 * SQUARE for lane in range(SQUARE)] for start in (0, half)]
    for _ in range(half.bit_length()):
        rows = [
            code.value(f"vector.shuffle {upper}, {lower} {order} : {vector(SQUARE)}, {vector(SQUARE)}")
            for upper, lower in zip(rows[:half], rows[half:], strict=True)
            for order in orders
        ]
    return rows

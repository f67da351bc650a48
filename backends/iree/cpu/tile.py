"""The register tile that every kernel spends its time in."""

from collections.abc import Callable, Sequence

from ....system.cpu_features import cpu_features
from .writer import Buffer, Expression, Index, Writer, vector

ROWS = 6
_HAS_AVX512 = "avx512_f" in cpu_features()
LANES = 64 if _HAS_AVX512 else 16
"""ROWS sums of LANES values fill three quarters of the registers with AVX-512, AVX2 and NEON alike."""
SQUARE = 16 if _HAS_AVX512 else 8
"""The side of a block that is transposed in registers."""
MULTIPLIES_PAIRS = "avx512_bf16" in cpu_features()
"""Whether one instruction multiplies two pairs of bf16 numbers and adds them to an fp32 sum."""


def accumulate(
    code: Writer, sums: Sequence[str], depth: Index, panel: Buffer, factor: Callable[[int, Expression], str]
) -> list[str]:
    """sums[row] += factor(row, step) * panel[step], for each step below `depth`."""
    multiply_add = _multiply_add_pairs if panel.holds_pairs else _multiply_add
    with code.loop(depth, carried=sums, lanes=LANES) as loop:
        column = code.load(panel, loop.index, 0, lanes=LANES)
        loop.values = [
            multiply_add(code, code.broadcast(factor(row, loop.index), LANES), column, total)
            for row, total in enumerate(loop.values)
        ]
    return loop.values


def _multiply_add(code: Writer, first: str, second: str, total: str) -> str:
    return code.arithmetic("vector.fma", LANES, first, second, total)


def _multiply_add_pairs(code: Writer, first: str, second: str, total: str) -> str:
    whole, register, pairs = vector(LANES), vector(SQUARE), vector(2 * SQUARE, "bf16")
    for start in range(0, LANES, SQUARE):
        lanes = list(range(start, start + SQUARE))
        sums, *factors = (
            code.value(f"vector.shuffle {value}, {value} {lanes} : {whole}, {whole}")
            for value in (total, first, second)
        )
        operands = [sums, *(code.value(f"llvm.bitcast {factor} : {register} to {pairs}") for factor in factors)]
        sums = code.value(
            f'llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"({", ".join(operands)})'
            f" : ({register}, {pairs}, {pairs}) -> {register}"
        )
        merged = [LANES + lane - start if lane in lanes else lane for lane in range(LANES)]
        total = code.value(f"vector.shuffle {total}, {sums} {merged} : {whole}, {register}")
    return total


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

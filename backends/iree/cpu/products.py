"""Linear layers and convolutions: a weight times a panel of the input, which is laid out as it is needed."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from .tile import LANES, ROWS, SQUARE, accumulate, transposed
from .writer import Buffer, Expression, Index, Writer, tiles, vector

_PANEL_DEPTH = 256
_MOST_OUTPUTS = 384
"""Per workgroup. More would spread the cost of a panel further, but its sums would crowd the panel out of the cache."""


def _outputs_per_workgroup(outputs: int) -> int:
    even_share = -(-outputs // -(-outputs // _MOST_OUTPUTS))
    return -(-even_share // SQUARE) * SQUARE


def _multiply(
    code: Writer,
    weight: Buffer,
    bias: Buffer,
    panel_depth: int,
    fill: Callable[[Buffer, Expression, Expression], None],
) -> tuple[Buffer, Expression, Expression, int]:
    """`fill(panel, start, depth)` lays out a part of the input. Returns this workgroup's sums, its first output, its
    number of outputs, and the number of workgroups along the outputs."""
    outputs, inputs = weight.shape
    assert isinstance(outputs, int)
    share = _outputs_per_workgroup(outputs)
    panel = replace(code.scratch(panel_depth, LANES), holds_pairs=weight.holds_pairs)
    sums = code.scratch(share + ROWS, LANES)
    first = code.workgroup(1) * share
    count = code.least(share, outputs - first)
    with code.loop(share + ROWS) as output:
        start = code.broadcast(code.load(bias, code.least(first + output.index, outputs - 1)), LANES)
        code.store(start, sums, output.index, 0, lanes=LANES)
    with code.loop(inputs, panel_depth) as part:
        depth = code.least(panel_depth, inputs - part.index)
        fill(panel, part.index, depth)
        with code.loop(count, ROWS) as group:
            rows = [group.index + row for row in range(ROWS)]
            sources = [code.least(first + row, outputs - 1) for row in rows]
            totals = [code.load(sums, row, 0, lanes=LANES) for row in rows]
            totals = accumulate(
                code, totals, depth, panel, lambda row, at: code.load(weight, sources[row], part.index + at)
            )
            for row, total in zip(rows, totals, strict=True):
                code.store(total, sums, row, 0, lanes=LANES)
    return sums, first, count, -(-outputs // share)


def linear(code: Writer, out: Buffer, x: Buffer, weight: Buffer, bias: Buffer) -> tuple[Index, ...]:
    """A workgroup takes LANES tokens. Both sizes of the weight's buffer are multiples of SQUARE."""
    x, out = x.as_matrix(), out.as_matrix()
    tokens = x.shape[0]
    first_token = code.workgroup(0) * LANES

    def tokens_from(lane: Expression) -> list[Expression]:
        """Lanes beyond the end repeat the last token."""
        return [code.least(first_token + lane + row, tokens - 1) for row in range(SQUARE)]

    def fill(panel: Buffer, start: Expression, depth: Expression) -> None:
        with code.loop(LANES, SQUARE) as lane, code.loop(depth, SQUARE) as step:
            square = [code.load(x, token, start + step.index, lanes=SQUARE) for token in tokens_from(lane.index)]
            for row, values in enumerate(transposed(code, square)):
                code.store(values, panel, step.index + row, lane.index, lanes=SQUARE)

    sums, first, count, groups = _multiply(code, weight, bias, _PANEL_DEPTH, fill)
    with code.loop(LANES, SQUARE) as lane, code.loop(count, SQUARE) as output:
        square = [code.load(sums, output.index + row, lane.index, lanes=SQUARE) for row in range(SQUARE)]
        for token, values in zip(tokens_from(lane.index), transposed(code, square), strict=True):
            code.store(values, out, token, first + output.index, lanes=SQUARE)
    return tiles(tokens, LANES), groups, 1


def convolution(
    code: Writer, out: Buffer, x: Buffer, weight: Buffer, bias: Buffer, *, stride: Sequence[int], padding: Sequence[int]
) -> tuple[Index, ...]:
    """Two-dimensional. A workgroup takes LANES consecutive pixels of one output image."""
    batches, _, height, width = x.shape
    outputs, channels, tall, wide = weight.shape
    assert isinstance(tall, int) and isinstance(wide, int)
    taps = tall * wide
    pixels = out.shape[2] * out.shape[3]
    first_pixel, batch = code.workgroup(0) * LANES, code.workgroup(2)
    integers, flags, floats = vector(LANES, "i32"), vector(LANES, "i1"), vector(LANES)

    def spread(index: Index) -> str:
        scalar = code.value(f"arith.index_cast {code.index(index)} : index to i32")
        return code.value(f"vector.broadcast {scalar} : i32 to {integers}")

    def apply(operation: str, values: str, index: Index) -> str:
        return code.value(f"arith.{operation} {values}, {spread(index)} : {integers}")

    pixel = apply("addi", code.value(f"arith.constant dense<{list(range(LANES))}> : {integers}"), first_pixel)
    exists = apply("cmpi ult,", pixel, pixels)
    top = apply("muli", apply("divui", pixel, out.shape[3]), stride[0])
    left = apply("muli", apply("remui", pixel, out.shape[3]), stride[1])
    zero = code.constant(0, LANES)
    keeps_layout = tuple(stride) == (1, 1) and wide == 2 * padding[1] + 1

    def read(channel: Expression, down: Expression, right: Expression) -> str:
        row, column = apply("addi", top, down), apply("addi", left, right)
        inside = exists
        for position, size in ((row, height), (column, width)):  # unsigned, so a negative position is outside too
            inside = code.value(f"arith.andi {inside}, {apply('cmpi ult,', position, size)} : {flags}")
        if keeps_layout:
            start = code.index(x.offset((batch, channel, down, right + first_pixel)))
            return code.value(
                f"vector.maskedload {x.name}[{start}], {inside}, {zero} : {x.type}, {flags}, {floats} into {floats}"
            )
        start = code.index(x.offset((batch, channel, 0, 0)))
        offsets = code.value(f"arith.addi {apply('muli', row, width)}, {column} : {integers}")
        return code.value(
            f"vector.gather {x.name}[{start}] [{offsets}], {inside}, {zero}"
            f" : {x.type}, {integers}, {flags}, {floats} into {floats}"
        )

    def fill(panel: Buffer, start: Expression, depth: Expression) -> None:
        with code.loop(taps) as tap, code.loop(depth // taps) as channel:
            values = read(start // taps + channel.index, tap.index // wide - padding[0], tap.index % wide - padding[1])
            code.store(values, panel, channel.index * taps + tap.index, 0, lanes=LANES)

    matrix = replace(weight, shape=(outputs, channels * taps))
    sums, first, count, groups = _multiply(code, matrix, bias, _PANEL_DEPTH // taps * taps, fill)
    with code.loop(count) as output:
        values = code.load(sums, output.index, 0, lanes=LANES)
        start = code.index(out.offset((batch, first + output.index, 0, first_pixel)))
        code.lines.append(f"vector.maskedstore {out.name}[{start}], {exists}, {values} : {out.type}, {flags}, {floats}")
    return tiles(pixels, LANES), groups, batches

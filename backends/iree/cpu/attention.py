"""Attention with a running softmax, so that its memory does not grow with the number of tokens."""

import torch

from .tile import LANES, ROWS, accumulate
from .writer import Buffer, Expression, Index, Writer, tiles, vector

WIDEST_HEAD = 512
_KEYS_AT_ONCE = 16 * ROWS
_FLOAT = torch.finfo(torch.float32)


def _or_broadcast(buffer: Buffer, *position: Index) -> list[Index]:
    return [0 if size == 1 else index for index, size in zip(position, buffer.shape, strict=True)]


def _larger(code: Writer, first: str, second: str) -> str:
    """One instruction, unlike arith.maximumf. A NaN score still reaches the result through its exponential."""
    is_larger = code.arithmetic("arith.cmpf ogt,", LANES, first, second)
    return code.value(f"arith.select {is_larger}, {first}, {second} : {vector(LANES, 'i1')}, {vector(LANES)}")


def attention(
    code: Writer, out: Buffer, q: Buffer, k: Buffer, v: Buffer, bias: Buffer | None = None
) -> tuple[Index, ...]:
    """softmax(q kᵀ + bias) v. A workgroup takes LANES queries of one head, one in each lane."""
    batches, heads, tokens, width = q.shape
    keys, value_width = v.shape[2:]
    assert isinstance(width, int) and isinstance(value_width, int)
    queries = code.scratch(width, LANES)
    scores = code.scratch(_KEYS_AT_ONCE, LANES)
    result = code.scratch(value_width + ROWS, LANES)
    first_token, head, batch = code.workgroup(0) * LANES, code.workgroup(1), code.workgroup(2)
    zero = code.constant(0, LANES)

    def token_in(lane: Expression) -> Expression:
        """Lanes and rows beyond the end repeat the last one, which spares the kernel a second path."""
        return code.least(first_token + lane, tokens - 1)

    def score(first_key: Expression, count: Expression, peak: str) -> str:
        """Fills `scores`, and returns the highest score so far."""
        if bias is not None:
            with code.loop(LANES) as lane, code.loop(tiles(count, ROWS) * ROWS) as key:
                position = batch, head, token_in(lane.index), code.least(first_key + key.index, keys - 1)
                code.store(code.load(bias, *_or_broadcast(bias, *position)), scores, key.index, lane.index)
        with code.loop(count, ROWS, [peak], LANES) as group:
            rows = [group.index + row for row in range(ROWS)]
            sources = [code.least(first_key + row, keys - 1) for row in rows]
            sums = [zero if bias is None else code.load(scores, row, 0, lanes=LANES) for row in rows]
            sums = accumulate(code, sums, width, queries, lambda row, at: code.load(k, batch, head, sources[row], at))
            for row, total in zip(rows, sums, strict=True):
                code.store(total, scores, row, 0, lanes=LANES)
                group.values = [_larger(code, total, *group.values)]
        return group.values[0]

    def exponential(value: str, peak: str) -> str:
        return code.arithmetic("math.exp", LANES, code.arithmetic("arith.subf", LANES, value, peak))

    def add_values(first_key: Expression, count: Expression, decay: str) -> None:
        with code.loop(value_width, ROWS) as group:
            rows = [group.index + row for row in range(ROWS)]
            sources = [code.least(row, value_width - 1) for row in rows]
            sums = [code.arithmetic("arith.mulf", LANES, code.load(result, row, 0, lanes=LANES), decay) for row in rows]
            sums = accumulate(
                code, sums, count, scores, lambda row, at: code.load(v, batch, head, first_key + at, sources[row])
            )
            for row, total in zip(rows, sums, strict=True):
                code.store(total, result, row, 0, lanes=LANES)

    with code.loop(LANES) as lane, code.loop(width) as column:
        code.store(code.load(q, batch, head, token_in(lane.index), column.index), queries, column.index, lane.index)
    with code.loop(value_width + ROWS) as column:
        code.store(zero, result, column.index, 0, lanes=LANES)

    with code.loop(keys, _KEYS_AT_ONCE, [code.constant(_FLOAT.min, LANES), zero], LANES) as block:
        old_peak, old_total = block.values
        count = code.least(_KEYS_AT_ONCE, keys - block.index)
        peak = score(block.index, count, old_peak)
        decay = exponential(old_peak, peak)
        with code.loop(count, carried=[code.arithmetic("arith.mulf", LANES, old_total, decay)], lanes=LANES) as key:
            weight = exponential(code.load(scores, key.index, 0, lanes=LANES), peak)
            code.store(weight, scores, key.index, 0, lanes=LANES)
            key.values = [code.arithmetic("arith.addf", LANES, weight, *key.values)]
        add_values(block.index, count, decay)
        block.values = [peak, *key.values]

    # The peak's own weight is 1, so a smaller total means that every key was masked. Such a query gives zeros.
    total = _larger(code, code.constant(1, LANES), block.values[1])
    with code.loop(value_width) as column:
        mean = code.arithmetic("arith.divf", LANES, code.load(result, column.index, 0, lanes=LANES), total)
        code.store(mean, result, column.index, 0, lanes=LANES)
    with code.loop(LANES) as lane, code.loop(value_width) as column:
        code.store(code.load(result, column.index, lane.index), out, batch, token_in(lane.index), head, column.index)
    return tiles(tokens, LANES), heads, batches

"""For the mock's own tests, which must be importable without Triton."""

import triton
import triton.language as tl


@triton.jit
def row_softmax(rows, output, width: tl.constexpr):
    offsets = tl.program_id(0) * width + tl.arange(0, width)
    row = tl.load(rows + offsets)
    powers = tl.exp(row - tl.max(row))
    tl.store(output + offsets, powers / tl.sum(powers))

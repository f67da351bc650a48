"""Made-up inputs and weights for a block."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch

Layout = tuple[list[int], str]
"""A shape, and the name of a dtype."""

_SHIFT = 256
"""Elements between the starts of two weights that share memory. It keeps them aligned, and their values apart."""
_SMALL_FLOATS = 0x8F
"""The bits of a packed byte that may be set. Wherever a float lies among such bytes, it is small."""


def random_tensors(layouts: Sequence[Layout], device: torch.device, *, weights: bool) -> list[torch.Tensor]:
    generator = torch.Generator(device).manual_seed(int(weights))
    tensors = []
    for shape, name in layouts:
        dtype = getattr(torch, name)
        if weights and dtype in (torch.int8, torch.uint8):
            values = torch.randint(-127, 128, shape, dtype=torch.int8, device=device, generator=generator)
            tensors.append(values if dtype == torch.int8 else values.view(dtype).bitwise_and_(_SMALL_FLOATS))
            continue
        if not dtype.is_floating_point:
            tensors.append(torch.full(shape, dtype == torch.bool, dtype=dtype, device=device))
            continue
        # Unit variance from layer to layer, so that no path of the block drowns out another.
        bound = math.sqrt(3 / max(1, math.prod(shape[1:]))) if weights and len(shape) > 1 else 1.0
        tensors.append(torch.empty(shape, device=device).uniform_(-bound, bound, generator=generator).to(dtype))
    return tensors


def empty_tensors(layouts: Sequence[Layout], device: torch.device) -> list[torch.Tensor]:
    return [torch.empty(shape, dtype=getattr(torch, name), device=device) for shape, name in layouts]


def shared_weights(layouts: Sequence[Layout], device: torch.device) -> list[torch.Tensor]:
    """Random weights that overlap, so that a block's take little more memory than its largest few."""
    pools = weight_pools(layouts)
    weights = {}
    for pool, (_, members) in zip(
        random_tensors([each for each, _ in pools], device, weights=True), pools, strict=True
    ):
        for place, index in enumerate(members):
            shape = layouts[index][0]
            weights[index] = pool.view(-1)[place * _SHIFT :][: math.prod(shape)].view(shape)
    return [weights[index] for index in range(len(layouts))]


def weight_pools(layouts: Sequence[Layout]) -> list[tuple[Layout, list[int]]]:
    """What `shared_weights` allocates, each with the weights that lie in it: those whose values have one scale."""
    groups = defaultdict(list)
    for index, (shape, dtype) in enumerate(layouts):
        groups[max(1, math.prod(shape[1:])) if len(shape) > 1 else None, dtype].append(index)
    pools = []
    for (row, dtype), members in groups.items():
        length = max(place * _SHIFT + math.prod(layouts[index][0]) for place, index in enumerate(members))
        pools.append((([math.ceil(length / row), row] if row else [length], dtype), members))
    return pools

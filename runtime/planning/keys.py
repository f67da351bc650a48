"""The store's key for a region call, the choice of which sizes may vary, and words for what changed."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ...contract import FORMAT, digest
from ...contract.messages import Request
from ...contract.values import NUMBER, RULER, dtype_name
from ...store import Key

SIZES = "sizes"
Pattern = list[list[int | None]]
"""The inputs' shapes, with None for a size that may vary."""

_IMAGE_RANKS = (4, 5)
_TEXT_INPUTS = ("context", "txt", "encoder_hidden_states", "cap_feats")
_DIGESTED = ("configuration", "arguments", "weights")


def _structure(skeleton: dict[str, Any]) -> dict[str, Any]:
    children = [(name, child and _structure(child)) for name, child in skeleton.get("children", ())]
    return {**skeleton, "attributes": {}, "children": children}


def configuration(request: Request) -> str:
    return digest(_structure(request["skeleton"]))


def family_parts(request: Request) -> dict[str, str]:
    """All but the backend and the sizes. The block's source and attributes are guards: finding them takes a trace."""
    return {
        "format": str(FORMAT),
        "torch": str(torch.__version__),
        "device number": str(torch.device(request["device"]).index or 0),
        "region": request["region"],
        "configuration": configuration(request),
        "arguments": digest([request["call"], [len(shape) for shape, _ in request["inputs"]]]),
        "input types": _types(request["inputs"]),
        "weights": digest(request["weights"]),
        "weight types": " ".join(sorted({dtype for _, dtype in request["weights"]})),
        "attention": "the user's own" if request["opaque_attention"] else "standard",
    }


def _types(layouts: Iterable[tuple[list[int], str]]) -> str:
    return " ".join(dtype for _, dtype in layouts)


def with_sizes(parts: dict[str, str], pattern: Sequence[Sequence[int | None]]) -> Key:
    return Key({**parts, SIZES: json.dumps(pattern, separators=(",", ":"))})


def pattern_of(key: Key) -> Pattern:
    pattern: Pattern = json.loads(key.parts[SIZES])
    return pattern


def is_sibling(key: Key, parts: dict[str, str]) -> bool:
    """Whether the key has these parts, whatever its sizes."""
    return len(key.parts) == len(parts) + 1 and parts.items() <= key.parts.items()


def admits(pattern: Pattern, shapes: list[list[int]]) -> bool:
    """Only an artifact's size guards tell whether it takes a batch of one."""
    return all(
        (size > 1 or at == 0) if fixed is None else size == fixed
        for wanted, shape in zip(pattern, shapes, strict=True)
        for at, (fixed, size) in enumerate(zip(wanted, shape, strict=True))
    )


def dynamic_dimensions(pattern: Pattern) -> list[list[int]]:
    return [[dimension for dimension, size in enumerate(shape) if size is None] for shape in pattern]


def choose_pattern(mode: str, request: Request, earlier: Sequence[Pattern]) -> Pattern:
    """`earlier` are the patterns that this region was built for. Export fixes again whatever the weights dictate."""
    varying: list[set[int]] = []
    # Such a call is compiled only when its rows are tokens, whose number is sure to change.
    takes_rows = all(len(shape) <= 2 for shape, _ in request["inputs"])
    for index, (shape, dtype) in enumerate(request["inputs"]):
        if mode == "dynamic":
            varying.append(set(range(len(shape) if len(shape) <= max(_IMAGE_RANKS) else 3)))
            continue
        changed = {at for pattern in earlier for at, size in enumerate(pattern[index]) if size != shape[at]}
        # Who changes the width will change the height.
        if len(shape) in _IMAGE_RANKS and max(changed, default=0) >= 2:
            changed.update(range(2, len(shape)))
        if takes_rows and shape and "float" in dtype:
            changed.add(0)
        varying.append(changed if mode == "auto" else set())
    rulers = [index for index, (_, dtype) in enumerate(request["inputs"]) if dtype == dtype_name(RULER)]
    if any(varying[index] for index in rulers):
        for index in rulers:
            varying[index].add(0)
    # Compilers specialise a size of 1 whatever they are told.
    return [
        [None if at in dimensions and size > 1 else size for at, size in enumerate(shape)]
        for (shape, _), dimensions in zip(request["inputs"], varying, strict=True)
    ]


def at_other_batches(request: Request) -> list[Request]:
    """The same call with a batch of one, as at cfg 1, or of two if it has one. Empty if it has no batch."""
    shapes = [shape for shape, _ in request["inputs"] if len(shape) > 1]
    if not any(len(shape) > 2 for shape in shapes):
        return []
    batch, other = shapes[0][0], 2 if shapes[0][0] == 1 else 1

    def changed(most_dimensions: float) -> Request:
        inputs = [
            ([other, *shape[1:]] if 1 < len(shape) <= most_dimensions and shape[0] == batch else shape, dtype)
            for shape, dtype in request["inputs"]
        ]
        # A `torch.Size` among the arguments starts with the batch too.
        first_ruler = next((at for at, (_, dtype) in enumerate(inputs) if dtype == dtype_name(RULER)), None)
        if first_ruler is not None and inputs[first_ruler][0] == [batch]:
            inputs[first_ruler] = [other], dtype_name(RULER)
        return {**request, "inputs": inputs}

    # A batch of one does not show whether a table of positions is each sample's, as in Flux, or shared, as in Wan.
    has_table = batch == 1 and any(len(shape) > max(_IMAGE_RANKS) for shape in shapes)
    return [changed(math.inf), *[changed(max(_IMAGE_RANKS))] * has_table]


def explain_rebuild(key: Key, request: Request, names: list[str], others: Iterable[Key]) -> str:
    """How this call differs from the most similar one that was built, as in "text length 77 → 154"."""
    same_block = [other for other in others if other != key and _is_same_block(key, other)]
    explanations = [_changes(key, other, request, names) for other in same_block]
    fewest = sorted((changes for changes in explanations if changes), key=len)[:1]
    return ", ".join(*fewest) if fewest else ""


def _is_same_block(key: Key, other: Key) -> bool:
    """Weights of the same types in other shapes are those of a wider or narrower block."""
    differences = key.differences(other).keys()
    is_other_width = "weights" in differences and "weight types" not in differences
    return not (is_other_width or differences & {"configuration", "backend", "draft"})


def _changes(key: Key, other: Key, request: Request, names: list[str]) -> list[str]:
    differences = key.differences(other)
    changes = [_change_of(part, old, new) for part, (old, new) in differences.items() if part != SIZES]
    if SIZES in differences and "arguments" not in differences:
        for name, before, (shape, dtype) in zip(names, pattern_of(other), request["inputs"], strict=True):
            changes += [
                f"{_size_name(name, at, len(shape))} {old} → {new}"
                for at, (old, new) in enumerate(zip(before, shape, strict=True))
                if old not in (None, new) and dtype not in map(dtype_name, (RULER, NUMBER))
            ]
    return list(dict.fromkeys(changes))


def _change_of(part: str, old: str | None, new: str | None) -> str:
    if part.endswith(" backend"):
        return "Kiln was updated"
    return f"its {part} changed" if part in _DIGESTED else f"{part} {old or 'none'} → {new or 'none'}"


def _size_name(parameter: str, dimension: int, rank: int) -> str:
    if dimension == 0:
        return "batch"
    if rank == 3 and dimension == 1:
        return "text length" if parameter in _TEXT_INPUTS else "tokens"
    if rank in _IMAGE_RANKS and dimension >= 2:
        return ("frames", "height", "width")[dimension - rank]
    return f"size {dimension} of {parameter}"

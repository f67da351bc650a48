"""What a cache holds, summed up for the panel."""

from collections import defaultdict
from typing import Any

from ...store import Store


def inventory(store: Store) -> dict[str, Any]:
    sizes: dict[tuple[str, str], list[int]] = defaultdict(list)
    for listed in store.overview():
        parts = listed.key.parts
        sizes[parts["region"], parts["backend"]].append(listed.size_bytes)
    return {
        "entries": sum(map(len, sizes.values())),
        "size_bytes": sum(map(sum, sizes.values())),
        "limit_bytes": store.max_bytes,
        "regions": [
            {"region": region, "backend": backend, "entries": len(each), "size_bytes": sum(each)}
            for (region, backend), each in sizes.items()
        ],
    }

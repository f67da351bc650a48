"""Kiln's counters in Prometheus' text format."""

from collections import Counter
from collections.abc import Mapping

from ... import backends
from ...store import Store
from ..artifacts.library import Library
from ..builds.jobs import STATES, Job

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def metrics_text(library: Library, region_calls: Mapping[str, int], jobs: list[Job], store: Store) -> str:
    entries = store.overview()
    calls = {_labels(path=path): count for path, count in region_calls.items()}
    # A series that is absent until its first job would make alerts on it see no data.
    states = Counter({_labels(backend=name, state=state): 0 for name in backends.NAMES for state in STATES})
    states.update(_labels(backend=job.backend, state=job.state) for job in jobs)
    failures = Counter(_labels(backend=job.backend, kind=job.failure.kind) for job in jobs if job.failure)
    worker_bytes = sum(job.memory_bytes for job in jobs if job.state == "running")
    families = [
        _family("compiles_total", "Artifacts built.", library.compiles),
        _family("cache_hits_total", "Artifacts loaded that this server did not build.", library.cache_hits),
        _family("region_calls_total", "Region calls, by the path whose result was used.", calls),
        _family("jobs", "Jobs in the status, which keeps the last few hundred.", states),
        _family("failed_jobs", "Failed jobs in the status, by the kind of failure.", failures),
        _family("worker_memory_bytes", "RAM that the running job uses.", worker_bytes),
        _family("missing_regions", "Regions that the mode cache-only found no artifact for.", len(library.misses)),
        _family("cache_entries", "Entries in the cache.", len(entries)),
        _family("cache_size_bytes", "The size of those entries.", sum(entry.size_bytes for entry in entries)),
        _family("cache_limit_bytes", "The size past which entries are evicted.", store.max_bytes),
    ]
    return "".join(families)


def _labels(**values: str) -> str:
    """Values are Kiln's own words, which need no escaping."""
    return "{" + ",".join(f'{name}="{value}"' for name, value in values.items()) + "}"


def _family(name: str, meaning: str, samples: int | Mapping[str, int]) -> str:
    by_labels = {"": samples} if isinstance(samples, int) else samples
    lines = [
        f"# HELP kiln_{name} {meaning}",
        f"# TYPE kiln_{name} {'counter' if name.endswith('_total') else 'gauge'}",
        *(f"kiln_{name}{labels} {value}" for labels, value in sorted(by_labels.items())),
    ]
    return "\n".join(lines) + "\n"

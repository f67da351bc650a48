"""The answer of the status route."""

from pathlib import Path
from typing import Any

from ..artifacts.library import Library
from ..builds.jobs import JobList
from ..dispatch.outcome import Journal
from ..settings import Settings


def status(library: Library, journal: Journal, jobs: JobList, settings: Settings) -> dict[str, Any]:
    return {
        "compiles": library.compiles,
        "cache_hits": library.cache_hits,
        "calls": dict(journal.calls),
        "comparisons": journal.comparisons,
        "jobs": [job.status() for job in jobs.all()],
        "misses": sorted(library.misses),
        "settings": {
            name: {"value": str(value) if isinstance(value, Path) else value, "origin": origin}
            for name, (value, origin) in settings.in_force().items()
        },
        "problems": settings.problems,
    }

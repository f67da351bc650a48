"""A failed job's reproducer as one file, for a bug report."""

import io
import zipfile
from pathlib import Path

from .jobs import JobList
from .reproducer import RECORD


def find_reproducer(jobs: JobList, reproducers: Path, job_id: str) -> Path | None:
    failure = next((job.failure for job in jobs.all() if job.id == job_id), None)
    if failure is None or not failure.reproducer:
        return None
    # A remembered failure is read from a file, so only the last part of its path is believed.
    folder = reproducers / Path(failure.reproducer).name
    return folder if (folder / RECORD).is_file() else None


def zipped(folder: Path) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in sorted(folder.iterdir()):
            if path.is_file() and not path.is_symlink():
                archive.write(path, f"{folder.name}/{path.name}")
    return content.getvalue()

"""Whether a disk is full."""

import os
import tempfile
from pathlib import Path

from .errors import is_disk_full

_PROBE_BYTES = 1 << 20


def has_room(folder: Path) -> bool:
    """Found by writing, as the free space says nothing of quotas. A folder that fails otherwise is not full."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            # Zeros would take no room on a disk that compresses.
            file.write(os.urandom(_PROBE_BYTES))
    except OSError as error:
        return not is_disk_full(error)
    return True

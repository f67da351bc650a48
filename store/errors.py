"""The store's exceptions."""

import errno


class StoreError(Exception):
    """Something could not be written to the cache."""

    def __init__(self, message: str, *, disk_full: bool = False) -> None:
        super().__init__(message)
        self.disk_full = disk_full


class ArchiveError(Exception):
    """An archive is refused. The text says why, as in "it is damaged"."""

    def __init__(self, message: str, *, too_large: bool = False) -> None:
        super().__init__(message)
        self.too_large = too_large


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)

"""Detecting from its metadata that an input file has changed."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from leastwise.errors import DataError
from leastwise.formatting import escape_unprintable


@dataclass(frozen=True)
class FileVersion:
    inode: int
    size: int
    modified_ns: int
    # Left out of `==`, since a backup or a chmod changes it too. None if it is too recent to differ after a write.
    changed_ns: int | None = field(compare=False)

    def is_certainly_same(self, later: FileVersion | None) -> bool:
        """Whether what was read from this version can be reused for the `later` one."""
        return (
            later is not None and self == later and self.changed_ns is not None and self.changed_ns == later.changed_ns
        )


def read_version(path: Path) -> FileVersion | None:
    """Return None if the file is missing."""
    try:
        file_stat = path.stat()
    except OSError:
        return None
    resolution_ns = 20_000_000 if file_stat.st_mtime_ns % 10**9 else 2 * 10**9  # of the file system's timestamps
    is_recent = time.time_ns() - file_stat.st_ctime_ns < resolution_ns
    return FileVersion(
        file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns, None if is_recent else file_stat.st_ctime_ns
    )


def check_versions(versions: Mapping[Path, FileVersion | None]) -> None:
    for path, version in versions.items():
        if read_version(path) != version:
            raise DataError(
                f"{escape_unprintable(str(path))} changed while it was being read. Wait until it is written, or read "
                "a copy."
            ) from None

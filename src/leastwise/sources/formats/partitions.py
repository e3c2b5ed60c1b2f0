"""Hive-partitioned directories, whose paths encode column values, as in sales/year=2024/part-0.parquet."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from leastwise.errors import DataError
from leastwise.formatting import escape_unprintable, format_list
from leastwise.sources.formats.table import ScanOptions, Table, TableHead, translate_read_errors
from leastwise.sources.names import Header

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_TRANSACTION_LOG_PATTERNS = (
    "_delta_log",
    ".hoodie",
    "metadata/*.metadata.json",
)  # of Delta, Hudi and Iceberg, which keep deleted rows
_NON_DATA_FILE = re.compile(
    r"(\.|~\$).*|(readme|licen[cs]e|changelog)(\.txt)?|thumbs\.db|desktop\.ini|"
    r".*\.(md|rst|pdf|docx?|html|png|jpe?g|svg|py|r|ipynb|sh|sql|ya?ml|toml|log|crc|md5|sha256)",
    re.IGNORECASE,
)
_EXTENSION = re.compile(r"(\.[^.]+)?(\.(gz|zst|bz2|xz))?$")


class PartitionedTable(Table):
    """A file's table, with a column for each value in its path."""

    def __init__(self, table: Table, values: Mapping[str, str | None]) -> None:
        self.table = table
        self.values = {name: value for name, value in values.items() if name not in table.header.counts}
        file_header = table.header
        self.header = Header(
            [*file_header.names, *self.values], file_header.owner, file_header.error_hint, file_header.index
        )
        self.format_metadata, self.size, self.supported_options = (
            table.format_metadata,
            table.size,
            table.supported_options,
        )

    @property
    def notes(self) -> Sequence[str]:  # type: ignore[override]
        return self.table.notes

    def iterate_frames(self, scan_options: ScanOptions) -> Iterator[pl.DataFrame]:
        return map(self._add_partition_columns, self.table.iterate_frames(self._restrict_to_file_columns(scan_options)))

    def read_head(self, scan_options: ScanOptions) -> TableHead:
        head = self.table.read_head(self._restrict_to_file_columns(scan_options))
        return TableHead(self._add_partition_columns(head.cells), head.is_complete)

    def _restrict_to_file_columns(self, scan_options: ScanOptions) -> ScanOptions:
        labels = [label for label in scan_options.labels if label not in self.values]
        return replace(scan_options, labels=labels or self.table.header.labels[:1])

    def _add_partition_columns(self, frame: pl.DataFrame) -> pl.DataFrame:
        return frame.with_columns(pl.lit(value, pl.String).alias(name) for name, value in self.values.items())


def list_data_files(directory: Path) -> list[Path]:
    """Return the data files below `directory`. They must share one extension and depth, to exclude other data."""
    name = escape_unprintable(str(directory))
    if any(any(directory.glob(log)) for log in _TRANSACTION_LOG_PATTERNS):
        raise DataError(
            f"{name} is a Delta, Hudi or Iceberg table, whose files hold deleted rows too. "
            "Pass a Polars lazy frame that scans it, such as pl.scan_delta(directory)."
        )
    files_by_pattern: dict[str, list[Path]] = {}
    with translate_read_errors(name):
        for path in _iterate_data_files(directory):
            extension = _EXTENSION.search(path.name.lower())
            pattern = "*/" * (len(path.parts) - len(directory.parts) - 1) + f"*{extension[0] if extension else ''}"
            files_by_pattern.setdefault(pattern, []).append(path)
    # Spark and Hive start the names of their metadata files, such as _SUCCESS, with an underscore.
    patterns = [pattern for pattern, files in files_by_pattern.items() if any(entry.name[0] != "_" for entry in files)]
    if not patterns:
        raise DataError(f"{name} is a directory with no data files. Name a file, or a directory that has some.")
    if len(patterns) > 1:
        examples = format_list(
            escape_unprintable(str(files_by_pattern[entry][0].relative_to(directory))) for entry in patterns
        )
        raise DataError(
            f"{name} has files of several formats or at several depths, such as {examples}. "
            f'Choose the data with one or more patterns, such as "{escape_unprintable(str(directory / patterns[0]))}".'
        )
    return files_by_pattern[patterns[0]]


def _iterate_data_files(directory: Path) -> Iterator[Path]:
    for path in sorted(directory.iterdir()):
        if not path.is_dir():
            if not _NON_DATA_FILE.fullmatch(path.name):
                yield path
        elif not path.name.startswith((".", "_")) or "=" in path.name:
            yield from _iterate_data_files(path)


def parse_partition_values(paths: Sequence[Path], roots: Sequence[Path]) -> list[dict[str, str | None]]:
    """Parse the name=value directories of each path, below the common ancestor of `paths` and `roots`."""
    if not any("=" in str(path.parent) for path in paths):
        return [{} for _ in paths]
    directories = [os.path.abspath(path.parent) for path in paths]
    common_root = os.path.commonpath([*directories, *map(os.path.abspath, roots)])
    values = []
    for directory in directories:
        pairs = (part.split("=", 1) for part in Path(directory).relative_to(common_root).parts if "=" in part)
        values.append({unquote(name): None if value == _HIVE_NULL else unquote(value) for name, value in pairs})
    return values

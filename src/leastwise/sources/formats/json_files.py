"""JSON records: one on each line, or one array of them."""

import json
from collections.abc import Iterator
from pathlib import Path

import polars as pl
from xopen import xopen

from leastwise.errors import DataError
from leastwise.sources.formats.frames import build_table_from_records
from leastwise.sources.formats.table import ScanOptions, Table, split_frame, translate_read_errors
from leastwise.sources.names import Header

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


def read_json(path: Path, name: str) -> Table:
    """Read a record on each line, or one array of records."""
    with translate_read_errors(name, ValueError, RecursionError), xopen(path, encoding="utf-8-sig", threads=0) as text:
        prefix = text.read(4096)
        if not prefix.lstrip().startswith("["):
            return _JsonLinesTable(path, name)
        records = json.loads(prefix + text.read())
    if not records or not all(isinstance(record, dict) for record in records):
        raise DataError(f'{name} holds no table. Write it as records: [{{"x": 1, "y": 2}}, ...].')
    return build_table_from_records(records, name)


class _JsonLinesTable(Table):
    """A record on each line. The types are inferred from all of them."""

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        schemas = (pl.scan_ndjson(chunk, infer_schema_length=None).collect_schema() for chunk in self._read_chunks())
        self.schema = pl.concat([schema.to_frame() for schema in schemas], how="diagonal_relaxed").schema
        self.header = Header(self.schema, name)

    def iterate_frames(self, scan_options: ScanOptions) -> Iterator[pl.DataFrame]:
        schema = {label: self.schema[label] for label in scan_options.labels}
        with translate_read_errors(self.header.owner, ValueError):
            for chunk in self._read_chunks():
                yield from split_frame(pl.read_ndjson(chunk, schema=schema), scan_options.batch_size)

    def _read_chunks(self) -> Iterator[bytes]:
        with xopen(self.path, "rb", threads=0) as file:
            while chunk := file.read(1 << 24) + file.readline():
                if not chunk.isspace():
                    yield chunk

"""The files that a result was computed from. They are tracked in memory only, and never written to an output."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from leastwise.files import PathLike, check_output
from leastwise.fitting.fit import FitResult
from leastwise.sources.opening import open_source
from leastwise.sources.source import Source
from leastwise.sources.writing import STANDARD_OUTPUT

# Every workbook opened as data in this process. A frame has no provenance, so `write_workbook` protects them all.
INPUT_WORKBOOKS: set[Path] = set()
_DIRECTORY = re.compile(r"^(sheet .*? of )?.*[/\\]")  # in a table's name


@dataclass(frozen=True)
class InputFiles:
    """Paths are resolved when the file is read, so that a later change of working directory does not affect them."""

    data_paths: frozenset[Path] = frozenset()  # no output may replace these
    model_paths: frozenset[Path] = frozenset()  # only `save` may replace these

    @classmethod
    def from_source(cls, source: Source) -> InputFiles:
        return cls(data_paths=resolve_paths(source.paths))

    @property
    def paths(self) -> frozenset[Path]:
        return self.data_paths | self.model_paths

    def merge(self, other: InputFiles) -> InputFiles:
        return InputFiles(self.data_paths | other.data_paths, self.model_paths | other.model_paths)

    def check_output(self, output: PathLike | None) -> None:
        """Refuse an `output=` argument that is one of these files."""
        if output is not None and str(output) != STANDARD_OUTPUT:
            check_output(output, self.paths)


NO_INPUT_FILES = InputFiles()


def resolve_paths(paths: Iterable[PathLike]) -> frozenset[Path]:
    return frozenset(Path(path).expanduser().resolve() for path in paths)


def open_data(data: Any) -> Source:
    """Open a `data` argument, and record its workbooks."""
    source = open_source(data)
    INPUT_WORKBOOKS.update(resolve_paths(path for path in source.paths if path.suffix.lower() == ".xlsx"))
    return source


def strip_directories(text: str, source: Source) -> str:
    """Reduce each path of `source` in `text` to its file name."""
    if _DIRECTORY.match(text):
        for table_name in (table.header.owner for table in source.engine.tables):
            if table_name in text:
                text = text.replace(table_name, _DIRECTORY.sub(r"\1", table_name))
    return text


def strip_remark_directories(fit: FitResult, source: Source) -> FitResult:
    """Remarks are written to model files and reports, which leave the machine."""
    remarks = (replace(remark, text=strip_directories(remark.text, source)) for remark in fit.remarks)
    return replace(fit, remarks=tuple(remarks))

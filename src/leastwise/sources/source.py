"""A re-readable data source with its read options."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from leastwise.errors import DataError, require
from leastwise.sources.engines.engine import Engine, T
from leastwise.sources.engines.local import LocalEngine
from leastwise.sources.engines.versions import check_versions
from leastwise.sources.names import MissingColumnError
from leastwise.sources.options import FORMAT_OPTIONS, ReadOptions
from leastwise.sources.parsing.parse_schema import SchemaMismatchError
from leastwise.sources.reader import Reader
from leastwise.sources.schema_inference import InferenceAttempt, SchemaInferrer
from leastwise.sources.threads import collect_resources, limit_blas_to_quota, release_after_job


@dataclass(frozen=True, eq=False)
class Source:
    """Keeps no state between jobs."""

    engine: Engine
    options: ReadOptions = ReadOptions()
    paths: Sequence[Path] = ()  # its input files, which no output may overwrite
    reopen: Callable[[], Source] | None = None  # returns a source of the current contents of those files
    resources: ExitStack | None = None  # its temporary files, if it was opened for one job

    def __post_init__(self) -> None:
        tables = self.engine.tables
        for name in sorted(FORMAT_OPTIONS.difference(*(table.supported_options for table in tables))):
            flag = f"--{name.replace('_', '-')}"
            owner = tables[0].header.owner
            require(not self.options.is_given(name), f"{name} ({flag}) does not apply to {owner}. Leave it out.")

    def read(self, job: Callable[[Reader], T], aligned: bool = False, repeatable: bool = True) -> T:
        """Run `job` with a schema inferred from the first rows. On a mismatch, retry with a schema from all rows.

        `aligned` keeps empty rows and totals, so that output rows align with the input. If `repeatable` is False
        (the output cannot be rolled back), the full scan runs first and `job` runs once.
        """
        with limit_blas_to_quota(), collect_resources():
            if self.resources:
                release_after_job(self.resources.close, is_outermost=True)  # an enclosing job may read it again
            try:
                result = self._run_job(job, aligned, repeatable)
            except Exception:
                check_versions(self.engine.versions)  # a changed file takes priority, as the likely root cause
                raise
            check_versions(self.engine.versions)
            return result

    def _run_job(self, job: Callable[[Reader], T], aligned: bool, repeatable: bool) -> T:
        try:
            return self._run_attempts(job, aligned, repeatable)
        except MissingColumnError as error:  # a workbook can have a sheet of contents before its data
            tables = [_find_sheet_with(error.name, table) for table in self.engine.tables]
            if None in tables or tables == self.engine.tables:
                raise
        return replace(self, engine=LocalEngine(tables))._run_job(job, aligned, repeatable)

    def _run_attempts(self, job: Callable[[Reader], T], aligned: bool, repeatable: bool) -> T:
        if not repeatable:
            return job(Reader(SchemaInferrer(self.engine, self.options, aligned, InferenceAttempt.ONLY)))
        try:
            return job(Reader(SchemaInferrer(self.engine, self.options, aligned, InferenceAttempt.FIRST)))
        except SchemaMismatchError as mismatch:
            mismatched_label = mismatch.label
        return job(
            Reader(SchemaInferrer(self.engine, self.options, aligned, InferenceAttempt.SECOND, mismatched_label))
        )


def _find_sheet_with(name: str, table: Any) -> Any:
    """Return `table` or the first later sheet of its workbook that has a column `name`; None if there is none."""
    try:
        first_header = table.header
        while table is not None and not table.header.matches(name):
            open_next = getattr(table, "open_next", None)
            table = open_next and open_next()
    except DataError:  # the remaining sheets hold no table
        return None
    # A sheet that shares a column with the first is another version of the data, and not the data under its contents.
    is_version = table and table.header is not first_header and any(map(table.header.matches, first_header.named))
    return None if is_version else table

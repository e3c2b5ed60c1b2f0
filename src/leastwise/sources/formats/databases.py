"""SQL queries. A result is spooled, so every pass sees the same rows in the same order."""

import re
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

from leastwise.errors import DataError, make_missing_extra_error, require
from leastwise.formatting import escape_unprintable
from leastwise.sources.formats.frames import build_table_from_columns
from leastwise.sources.formats.spool import Spool
from leastwise.sources.names import Header
from leastwise.sources.options import ReadOptions

_BATCH_ROW_COUNT = 50_000


class QueryResult(Spool):
    supported_options = frozenset({"query", "table"})
    file: Path | None = None  # set for a file-based database


def is_url(text: str) -> bool:
    return bool(re.match(r"[\w+]+://", text))


def redact_url(url: str) -> str:
    """Return the URL without its user, password and parameters."""
    scheme, _, rest = url.partition("://")
    # A password may contain any character or be a query parameter, so omit any text that could be part of one.
    is_ambiguous = "?" in rest.rpartition("@")[0]
    return f"{scheme}://{'...' if is_ambiguous else rest.rpartition('@')[2].partition('?')[0]}"


def read_query(url: str, options: ReadOptions) -> QueryResult:
    try:
        import sqlalchemy
    except ImportError:
        raise make_missing_extra_error("Reading a database", "sql") from None
    name = redact_url(url)
    require(
        (options.query is None) != (options.table is None),
        f"To read the database {name}, pass either --query or --table (in Python, query= or table= of lw.source).",
    )
    try:
        parsed_url = sqlalchemy.make_url(re.sub("^postgres://", "postgresql://", url))
        if "@" in f"{parsed_url.host}{parsed_url.database}" and parsed_url.host:
            raise ValueError  # the rest of a password would be parsed as the host
    except sqlalchemy.exc.ArgumentError, ValueError:
        raise DataError(f"Cannot read the URL {name}. In a password, write @ as %40 and / as %2F.") from None
    if parsed_url.get_backend_name() == "sqlite" and not Path(parsed_url.database or "").is_file():
        raise DataError(f"There is no database file at {name}. A full path takes four slashes: sqlite:////data/a.db")
    try:
        with sqlalchemy.create_engine(parsed_url, poolclass=sqlalchemy.NullPool).connect() as connection:
            quoted_table = ".".join(map(connection.dialect.identifier_preparer.quote, (options.table or "").split(".")))
            if connection.dialect.name == "sqlite":  # its driver would autocommit a DROP
                connection.exec_driver_sql("PRAGMA query_only = ON")
            if connection.dialect.driver == "psycopg":
                _register_infinity_loaders(connection.connection.driver_connection)
            streaming_connection = connection.execution_options(stream_results=True, no_parameters=True)
            result = streaming_connection.exec_driver_sql(options.query or f"SELECT * FROM {quoted_table}")
            header = Header(result.keys(), name)
            batches = (
                build_table_from_columns(header.labels, zip(*rows, strict=True)).frame
                for rows in result.partitions(_BATCH_ROW_COUNT)
            )
            spool = QueryResult(batches, header)
    except (sqlalchemy.exc.SQLAlchemyError, ImportError) as error:
        reason = str(getattr(error, "orig", error)).split("\n")[0]
        for secret in filter(None, (parsed_url.password, *parsed_url.normalized_query.get("password", ()))):
            reason = reason.replace(secret, "***").replace(quote(secret, safe=""), "***")
        raise DataError(f"Cannot read {name}: {escape_unprintable(reason)}") from None
    if parsed_url.database and not parsed_url.host:
        spool.file = Path(parsed_url.database)
    return spool


def _register_infinity_loaders(connection: Any) -> None:
    """Make psycopg load infinite dates as Python's maximum or minimum. By default it rejects the whole result."""
    from psycopg.types.datetime import DateLoader, TimestampLoader, TimestamptzLoader

    def make_loader(loader: Any, minimum: date, maximum: date) -> type:
        class InfinityLoader(loader):
            def load(self, data: Any) -> Any:
                return {b"infinity": maximum, b"-infinity": minimum}.get(bytes(data)) or super().load(data)

        return InfinityLoader

    adapters = connection.adapters
    utc_bounds = (bound.replace(tzinfo=UTC) for bound in (datetime.min, datetime.max))
    adapters.register_loader("date", make_loader(DateLoader, date.min, date.max))
    adapters.register_loader("timestamp", make_loader(TimestampLoader, datetime.min, datetime.max))
    adapters.register_loader("timestamptz", make_loader(TimestamptzLoader, *utc_bounds))

"""The command line as it may be shown: with no password in a usage error, and no directory or query in a report."""

import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperGroup, TyperOption

from leastwise.files import has_password
from leastwise.sources.formats.databases import is_url, redact_url


class RedactingGroup(TyperGroup):
    """Typer's usage errors quote the offending argument."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except typer.TyperException as error:
            for argument in filter(has_password, sys.argv[1:]):
                _, secret = re.split(r":[/\\]+", argument, maxsplit=1)
                error.message = error.message.replace(secret, "***").replace(repr(secret)[1:-1], "***")
            raise


def format_fit_command(context: typer.Context, data: Sequence[str], formula: str | None) -> str:
    """Rebuild the command from its parsed parameters, so that the spelling of an option does not matter."""
    arguments = [*map(_redact_data_argument, data), *([formula] if formula else [])]
    return shlex.join(["leastwise", "fit", *arguments, *_iterate_options(context)])


def _redact_data_argument(argument: str) -> str:
    if is_url(argument):
        return re.sub(r"(?<=:///).*[/\\]", "", redact_url(argument))  # with no host, the database is a file path
    path = Path(argument).expanduser()
    return "DIRECTORY" if path.is_dir() else path.name


def _iterate_options(context: typer.Context) -> Iterator[str]:
    for parameter in context.command.params:
        if not isinstance(parameter, TyperOption) or parameter.name is None:
            continue
        value = context.params[parameter.name]
        if value is None or value == parameter.default:
            continue
        if parameter.is_flag:
            yield (parameter.opts if value else parameter.secondary_opts)[0]
            continue
        for item in value if parameter.multiple else [value]:
            yield parameter.opts[0]
            if parameter.name == "query":
                yield "QUERY"
            else:
                yield item.name if isinstance(item, Path) else str(item)

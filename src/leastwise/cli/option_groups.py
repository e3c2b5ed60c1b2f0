"""Options that several commands share, as dataclasses that `expand_option_groups` flattens into a signature."""

import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from leastwise import api
from leastwise.api.arguments import check_urls
from leastwise.errors import require
from leastwise.report import sheets
from leastwise.sources.source import Source


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        parameter.name: parameter.annotation for parameter in parameters if is_dataclass(parameter.annotation)
    }
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @wraps(command)
    def run(**values: Any) -> None:
        check_urls(values.items())
        group_values = {
            name: group(**{key: values.pop(key) for key in members[name]}) for name, group in groups.items()
        }
        command(**values, **group_values)

    expanded = (member for parameter in parameters for member in members.get(parameter.name, {"": parameter}).values())
    keyword_parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in expanded]
    run.__signature__ = inspect.Signature(keyword_parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in keyword_parameters}
    return run


def make_option(panel: str | None, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False, **more)


def parse_assignments(items: list[str] | None, name: str, example: str) -> dict[str, str]:
    require(all("=" in item for item in items or ()), f"Write {name} as in {name} {example}.")
    return dict(item.rsplit("=", 1) for item in items or ())


@dataclass(frozen=True)
class InputOptions:
    sheet: Annotated[str | None, make_option("Reading", "A workbook's sheet, by name or number.")] = None
    encoding: Annotated[str, make_option("Reading", "Of text, if not UTF-8: cp1252, utf-16, ...")] = "utf-8"
    separator: Annotated[str | None, make_option("Reading", "Between fields; 'tab', or 'space' for aligned text.")] = (
        None
    )
    quotes: Annotated[bool, make_option("Reading", "Whether quotation marks enclose cells.")] = True
    skip_rows: Annotated[int | None, make_option("Reading", "Rows above the table.")] = None
    header: Annotated[bool | None, make_option("Reading", "Whether the table's first row names its columns.")] = None
    row_names: Annotated[
        bool | None, make_option("Reading", "Whether each row starts with a name that has no heading.")
    ] = None
    skip_footer: Annotated[int | None, make_option("Reading", "Rows of notes at the end, not counting empty ones.")] = (
        None
    )
    keep_totals: Annotated[bool, make_option("Reading", "Take rows that sum up others as data.", "--keep-totals")] = (
        False
    )
    decimal: Annotated[str | None, make_option("Reading", "The decimal mark: . or ,")] = None
    date_order: Annotated[str | None, make_option("Reading", "dmy or mdy, for dates like 03/04/2024.")] = None
    clock: Annotated[str | None, make_option("Reading", "h:mm or m:ss, for times like 19:40.")] = None
    latest_year: Annotated[int | None, make_option("Reading", "The last year that a two-digit year can mean.")] = None
    missing_values: Annotated[
        list[str] | None, make_option("Reading", "Cells that mean missing, as in --missing-values=-999,unknown.")
    ] = None
    types: Annotated[list[str] | None, make_option("Reading", "COLUMN=number, date or text. Repeatable.")] = None
    query: Annotated[str | None, make_option("Reading", "SQL to run, when DATA is a database URL.")] = None
    table: Annotated[str | None, make_option("Reading", "A table to read, when DATA is a database URL.")] = None
    threads: Annotated[int | None, make_option("Reading", "Threads to use, if not one for each core.")] = None

    def open_source(self, data: Any) -> Source:
        options = asdict(self) | {
            "missing_values": self.missing_values or (),
            "types": parse_assignments(self.types, "--types", "zip=text"),
        }
        separator = {"tab": "\t", r"\t": "\t", "space": " "}.get(self.separator or "", self.separator)
        return api.source(data, **options | {"separator": separator})


@dataclass(frozen=True)
class OutputOptions:
    as_json: Annotated[bool, make_option("Output", "Print JSON.", "--json")] = False
    level: Annotated[float, make_option("Output", "Of the intervals (0.95).")] = 0.95
    explain: Annotated[bool, make_option("Output", "The model in sentences.", "--explain")] = False
    effects: Annotated[bool, make_option("Output", "Each column's average marginal effect.", "--effects")] = False
    anova: Annotated[int | None, make_option("Output", "Analysis of variance of type 1, 2 or 3.")] = None
    vif: Annotated[bool, make_option("Output", "Variance inflation factors.", "--vif")] = False
    standardized: Annotated[bool, make_option("Output", "Standardised coefficients.", "--standardized")] = False
    importance: Annotated[bool, make_option("Output", "Each term's share of R².", "--importance")] = False
    test: Annotated[list[str] | None, make_option("Output", "A term, or a hypothesis such as 'a = b'. Repeatable.")] = (
        None
    )
    means: Annotated[list[str] | None, make_option("Output", "A category whose levels' adjusted means to give.")] = None
    contrasts: Annotated[list[str] | None, make_option("Output", "A category whose levels to compare in pairs.")] = None
    within: Annotated[
        list[str] | None, make_option("Output", "Another category, for means or contrasts within it.")
    ] = None
    scale: Annotated[Literal["model", "data"], make_option("Output", "data undoes a log target in --means.")] = "model"
    fixed_effects: Annotated[
        bool, make_option("Output", "The estimate of each level of the effects.", "--fixed-effects")
    ] = False
    cov: Annotated[bool, make_option("Output", "The covariances of the estimates.", "--cov")] = False
    path: Annotated[bool, make_option("Output", "The alphas, subsets or iterations tried.", "--path")] = False
    event_plot: Annotated[
        Path | None, make_option("Output", "Draw an event study in this .png, .svg or .pdf file.")
    ] = None
    tables: Annotated[Path | None, make_option("Output", "Write what is printed to this .xlsx file too.")] = None

    def __post_init__(self) -> None:
        require(not self.within or self.means or self.contrasts, "--within goes with --means or --contrasts.")
        require(self.means or self.scale == "model", "--scale goes with --means.")
        for columns in (self.means, self.contrasts):
            require(len(columns or ()) <= 1, "--means and --contrasts each take one column. Give others to --within.")
        if self.tables:
            sheets.check_workbook_name(self.tables)
        if self.event_plot:
            is_picture = self.event_plot.suffix.lower() in (".png", ".svg", ".pdf")
            require(is_picture, f"Cannot write {self.event_plot}: end its name in .png, .svg or .pdf.")

    def check_for_groups(self) -> None:
        require(
            self == OutputOptions(self.as_json, self.level, tables=self.tables),
            "Those options are for one model, and this has one for each group. Use show MODEL --group LABEL.",
        )

    @property
    def outputs(self) -> list[Path]:
        return [path for path in (self.tables, self.event_plot) if path]

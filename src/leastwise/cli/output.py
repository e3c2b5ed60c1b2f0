"""Results on standard output; progress on standard error."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import polars as pl

from leastwise.analysis.explanation import Sentences
from leastwise.analysis.hypotheses import Test
from leastwise.api.grouped import GroupedModel
from leastwise.api.model import Model
from leastwise.cli.option_groups import OutputOptions
from leastwise.errors import LeastwiseError
from leastwise.files import write_atomically
from leastwise.formatting import format_list, format_number, format_p_clause
from leastwise.formula.evaluate import invert_response
from leastwise.report import group_views, sheets
from leastwise.report.grid import DisplayTable
from leastwise.report.views import format_bullets, wrap_text
from leastwise.sources.threads import progress_callback

if TYPE_CHECKING:
    from leastwise.analysis.checking import Check

_PROGRESS_DELAY_SECONDS = 0.5

type Section = "pl.DataFrame | Sentences | Test | Check"


def print_json(value: object) -> None:
    def to_jsonable(item: object) -> object:
        return item.to_dicts() if isinstance(item, pl.DataFrame) else vars(item)

    print(json.dumps(value, indent=2, default=to_jsonable))


def compute_sections(model: Model | GroupedModel, output_options: OutputOptions) -> dict[str, Section]:
    """Compute the additional sections that `output_options` requests."""
    if isinstance(model, GroupedModel):
        output_options.check_for_groups()
        return {}
    (means,), (contrasts,) = output_options.means or [""], output_options.contrasts or [""]
    sections: dict[str, Callable[[], Section]] = {
        "explain": lambda: model.explain(output_options.level),
        "effects": lambda: model.effects(output_options.level).drop("column", "level"),
        "anova": lambda: model.anova(output_options.anova or 2),
        "vif": model.vif,
        "standardized": model.standardized,
        "importance": model.importance,
        "test": lambda: model.test(*output_options.test or (), level=output_options.level),
        "means": lambda: model.means(
            means, output_options.within, level=output_options.level, scale=output_options.scale
        ),
        "contrasts": lambda: model.contrasts(contrasts, output_options.within, level=output_options.level),
        "cov": model.cov,
        "fixed_effects": model.fixed_effects,
        "path": lambda: _get_search_path(model),
    }
    return {name: compute() for name, compute in sections.items() if getattr(output_options, name)}


def _get_search_path(model: Model) -> pl.DataFrame:
    search_path = model.history if model.path is None else model.path
    if search_path is None:
        raise LeastwiseError("--path needs gradient descent, a penalty or a subset.")
    return search_path


def print_model(model: Model | GroupedModel, output_options: OutputOptions, sections: dict[str, Section]) -> None:
    if isinstance(model, GroupedModel):
        _print_groups(model, output_options)
        return
    legends = {name: _format_legend(model, output_options, name, section) for name, section in sections.items()}
    if output_options.event_plot:
        figure = model.plot("event", level=output_options.level)
        with write_atomically(output_options.event_plot, model._inputs.paths) as temporary_path:
            figure.savefig(temporary_path, dpi=200)
    if output_options.tables:
        tables = sheets.build_model_sheets(model._fit, output_options.level)
        tables |= {
            name.capitalize().replace("_", " "): sheets.label_interval_columns(
                _convert_to_table(result), output_options.level
            )
            for name, result in sections.items()
        }
        if legend_texts := list(filter(None, legends.values())):
            tables["Legend"] = sheets.build_text_sheet("the added sheets", legend_texts)
        sheets.write_sheets(tables, output_options.tables, model._inputs.paths)
    if output_options.as_json:
        print_json(model.to_dict() | {"coefficients": model.coefficients(output_options.level)} | sections)
        return
    print(model.summary(output_options.level))
    for name, section in sections.items():
        print(f"\n{name.upper().replace('_', ' ')}\n{format_section(section)}")
        if legends[name]:
            print(wrap_text(legends[name], later=""))


def _print_groups(model: GroupedModel, output_options: OutputOptions) -> None:
    if output_options.tables:
        sheets.write_sheets(
            group_views.build_sheets(model._fit, model._groups, output_options.level),
            output_options.tables,
            model._inputs.paths,
        )
    if output_options.as_json:
        print_json(model.to_dict() | {"coefficients": model.coefficients(output_options.level)})
    else:
        print(model.summary())


def _format_legend(model: Model, output_options: OutputOptions, name: str, section: Section) -> str:
    response = model._fit.design.spec.response
    if name == "test" and len(output_options.test or ()) > 1:
        return "That is one test of them all together."
    if not isinstance(section, pl.DataFrame):
        return ""
    if name == "means":
        subject = invert_response(response).subject
        quantity = (
            f"Medians of {subject.label}"
            if output_options.scale == "data" and subject != response
            else f"Means of {response.label}"
        )
        if quantile := model._fit.predictor.quantile:
            quantity = f"The {quantile:g} quantile of {(subject if output_options.scale == 'data' else response).label}"
        message = (
            f"{quantity} by {format_list(output_options.means or ())}, with numbers at their means and other "
            "categories counting equally."
        )
        has_nulls = section["mean"].has_nulls()
    elif name == "contrasts":
        quantile_prefix = f"the {quantile:g} quantile of " if (quantile := model._fit.predictor.quantile) else ""
        message = (
            f"Differences in {quantile_prefix}{response.label} by {format_list(output_options.contrasts or ())}. "
            "p and the limits allow for comparing every pair (Tukey)."
        )
        has_nulls = section["estimate"].has_nulls()
    elif name == "anova":
        message = f"The analysis of variance is of type {output_options.anova}."
        has_nulls = section["ss"].has_nulls()
    else:
        return ""
    if has_nulls:
        message += (
            " What is n/a was left out, or rests on combinations of levels that no row has: merge rare levels, or "
            "drop an interaction."
        )
    return message


def _convert_to_table(section: Section) -> pl.DataFrame:
    if isinstance(section, pl.DataFrame):
        return section
    if isinstance(section, Sentences):
        return sheets.build_text_sheet("the model", section)
    if isinstance(section, Test):
        return pl.DataFrame([vars(section)]).drop("differences", "level")
    return sheets.build_check_sheet(section)


def format_section(section: Section) -> str:
    if isinstance(section, pl.DataFrame):
        return DisplayTable.from_frame(section, {"reference": lambda level: level or ""}).to_text()
    if isinstance(section, Sentences):
        return format_bullets(section)
    if isinstance(section, Test):
        return str(section)
    findings = [wrap_text(str(finding), f"{i}. ", "   ") for i, finding in enumerate(section, 1)]
    findings += [wrap_text(remark, later="") for remark in section.remarks]
    tests = {
        "Breusch-Pagan": section.breusch_pagan,
        "RESET": section.reset,
        "Jarque-Bera": section.jarque_bera,
        "Durbin-Watson": section.durbin_watson,
    }
    statistics = [
        f"{name} {format_number(test.statistic)} ({format_p_clause(test.p)})" for name, test in tests.items() if test
    ]
    statistics += [f"PRESS {format_number(section.press)}", f"leave-one-out RMSE {format_number(section.loo_rmse)}"]
    return "\n".join([*findings, "", wrap_text(", ".join(statistics), later="")])


@contextmanager
def show_progress() -> Iterator[None]:
    """Show the rows read in each pass, after _PROGRESS_DELAY_SECONDS, if standard error is a terminal."""
    start_time, bar = time.monotonic(), None

    def report(done: int, total: int | None) -> None:
        nonlocal bar
        if bar is None and time.monotonic() - start_time > _PROGRESS_DELAY_SECONDS:
            from rich.console import Console
            from rich.progress import BarColumn, Progress

            columns = "Reading", BarColumn(), "{task.completed:,.0f} rows"
            bar = stack.enter_context(
                Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            )
            bar.add_task("")
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done, total=total and max(total, done))

    with ExitStack() as stack:
        if sys.stderr.isatty():
            stack.callback(progress_callback.reset, progress_callback.set(report))
        yield

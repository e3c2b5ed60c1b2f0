"""Results as a workbook, with a sheet for each table."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from leastwise.analysis import marginal_effects, term_statistics
from leastwise.analysis.explanation import explain_fit
from leastwise.errors import require
from leastwise.files import PathLike, reject_password, write_atomically
from leastwise.fitting.fit import FitResult
from leastwise.fitting.notes import collect_notes
from leastwise.fitting.statistics import build_coefficient_table, build_instrument_test_table, compute_fit_statistics
from leastwise.report import views
from leastwise.workbook import create_workbook

if TYPE_CHECKING:
    from leastwise.analysis.checking import Check

Tables = Mapping[str, pl.DataFrame]


def check_workbook_name(path: PathLike) -> None:
    reject_password("path", path)
    require(
        Path(path).suffix.lower() == ".xlsx", f"Cannot write {path}: tables go in a workbook, so end its name in .xlsx."
    )


def write_sheets(tables: Tables, path: PathLike, inputs: Iterable[PathLike]) -> None:
    check_workbook_name(path)
    with write_atomically(path, inputs) as temporary_path, create_workbook(temporary_path) as workbook:
        for title, frame in tables.items():
            widths = [
                max(map(len, series.drop_nulls()), default=0) if series.dtype == pl.String else 0 for series in frame
            ]
            workbook.add_sheet(title, frame.columns, widths)(frame.iter_rows())


def build_text_sheet(title: str, texts: Sequence[str]) -> pl.DataFrame:
    return pl.DataFrame({title: list(texts)}, {title: pl.String})


def label_interval_columns(table: pl.DataFrame, level: float) -> pl.DataFrame:
    return table.rename({limit: f"{limit} {100 * level:g}%" for limit in ("lower", "upper")}, strict=False)


def build_model_sheets(fit: FitResult, level: float) -> dict[str, pl.DataFrame]:
    """Return the model summary as tables, with unformatted numeric values."""
    lines = [("Formula", fit.design.spec.formula[:30_000]), *views.build_details(fit).items()]
    lines += [("Key", views.format_legend(fit, level)), *(("Note", note[:30_000]) for note in collect_notes(fit))]
    metrics = asdict(compute_fit_statistics(fit))
    if fit.validation:
        metrics |= {
            f"held_out_{name}": getattr(fit.validation, name) for name in ("n", "rmse", "mae", "r2", "baseline_rmse")
        }
        if pinball := fit.validation.pinball:
            metrics |= {"held_out_pinball_loss": pinball.loss, "held_out_below": pinball.below}
    tables = {
        "Summary": pl.DataFrame(lines, ["about", "the model"], orient="row"),
        "Coefficients": label_interval_columns(build_coefficient_table(fit, level), level),
        "Statistics": pl.DataFrame(list(metrics.items()), {"statistic": pl.String, "value": pl.Float64}, orient="row"),
    }
    tests = build_instrument_test_table(fit)
    return tables if tests is None else tables | {"Instruments": tests}


def build_report_sheets(fit: FitResult, check: Check, level: float) -> dict[str, pl.DataFrame]:
    tables = build_model_sheets(fit, level) | {
        "In words": build_text_sheet("the model", explain_fit(fit, level)),
        "Effects": label_interval_columns(
            marginal_effects.compute_marginal_effects(fit, level).drop("column", "level"), level
        ),
        "Checks": build_check_sheet(check),
    }
    if fit.design.spec.instruments:
        return tables
    tables["Importance"] = term_statistics.compute_importance(fit).sort("share", descending=True, nulls_last=True)
    if fit.least_squares:
        tables["ANOVA of type 2"] = term_statistics.compute_anova(fit, 2)
    return tables


def build_check_sheet(check: Check) -> pl.DataFrame:
    rows: list[tuple[str | None, ...]] = [
        (finding.kind, finding.seen, finding.matters, finding.advice) for finding in check
    ]
    rows += [(None, remark, None, None) for remark in check.remarks]
    return pl.DataFrame(rows, dict.fromkeys(["finding", "seen", "why it matters", "advice"], pl.String), orient="row")

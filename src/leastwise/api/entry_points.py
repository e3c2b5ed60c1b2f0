"""The functions of the `leastwise` namespace."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any, Literal

import polars as pl

from leastwise.api.arguments import check_urls, guard_function, normalize_column_names
from leastwise.api.grouped import GroupedModel, create_model
from leastwise.api.inputs import INPUT_WORKBOOKS, InputFiles, open_data, resolve_paths, strip_remark_directories
from leastwise.api.model import Model
from leastwise.api.recipe import FitRequest, fit_formula
from leastwise.covariance.covariance_spec import CovarianceSpec, HacSpec
from leastwise.design.binding import bind_formula, check_ambiguous_names
from leastwise.design.model_spec import MissingPolicy
from leastwise.design.time.finding import TimeOptions, resolve_timeline
from leastwise.design.time.series_reader import wrap_series_reader
from leastwise.design.time.timeline import WindowUnit
from leastwise.errors import LeastwiseError, require
from leastwise.estimators.base import Estimator
from leastwise.estimators.least_squares import LeastSquares
from leastwise.estimators.shrinkage import Shrinkage
from leastwise.files import PathLike
from leastwise.fitting.training import TrainingSettings
from leastwise.formatting import suggest_names
from leastwise.report import sheets
from leastwise.sources.opening import open_source
from leastwise.sources.options import ReadOptions
from leastwise.sources.reader import Reader
from leastwise.sources.source import Source
from leastwise.sources.writing import write_table
lazy from leastwise.report.comparisons import Comparison
lazy from leastwise.report.overviews import Exploration


def fit(
    formula: Any = None,
    data: Any = None,
    *,
    target: str | None = None,
    auto: bool = False,
    by: str | Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    weights: str | None = None,
    frequencies: str | None = None,
    missing: MissingPolicy | None = None,
    se: str | HacSpec = "classical",
    cluster: str | Sequence[str] | None = None,
    time: str | Sequence[str] | Literal[False] | None = None,
    panel: str | None = None,
    holdout: float | None = None,
    cv: int | None = None,
    seed: int = 0,
    solver: Estimator | None = None,
) -> Model | Any:
    """Fit a linear model: `fit("log(price) ~ area + city", data)`, or `fit(data, target="price")`.

    formula: terms, perhaps followed by effects to absorb and by instruments: "y ~ x | firm + year | price ~ tax".
    data: a path, glob or list of paths; a pandas, Polars, Dask or Spark frame; an Arrow stream; a dict of
        columns; or `source(...)`, which adds options for reading.
    target: in place of a formula, use every sensible column but those in `exclude`, and impute their gaps. It is a
        column, or arithmetic such as "log(price)".
    auto: with `target`, choose curves, interactions and penalties too, and validate that choice.
    by: one or more columns, each of whose groups gets a fit of its own. The result is then a `GroupedModel`, and
        otherwise a `Model`.
    weights: a column of precision weights.
    frequencies: a column that says how many rows each row stands for.
    missing: "drop" rows with gaps (the default with a formula), raise an "error", "impute" each term's mean, or use
        "typical" values: a number's median, and for an unseen level the average one.
    se: "classical", "HC0" to "HC3", "newey-west" or "driscoll-kraay"; to set their lags, `NeweyWest(lags)` or
        `DriscollKraay(lags)`.
    cluster: one or two columns, for clustered errors; folds keep the first one's clusters whole.
    time, panel: the column of periods (or those of a year and a month), and that which tells several series apart.
        Both are found where the table is plainly a series, unless `time` is False.
    holdout, cv: score the method on this share of the rows, or on this many folds, shuffled by `seed`. A series is
        scored on later periods than it was trained on.
    solver: `LeastSquares()` (the default), `GradientDescent`, `Ridge`, `Lasso`, `ElasticNet`, `Shrinkage`, `Subset`,
        `Huber` or `Quantile`.
    """
    if target is not None and data is None:
        formula, data = None, formula
    check_urls(locals().items())
    require((formula is None) != (target is None), 'Give either a formula, such as "y ~ x", or a target column.')
    require(data is not None, 'Give the data too, as in fit("y ~ x", "table.csv").')
    require(target is not None or not exclude, "exclude goes with target. In a formula, write y ~ . - column.")
    require(target is not None or isinstance(formula, str), 'The formula comes first, as in fit("y ~ x", data).')
    if auto:
        require(not by, "auto chooses one model for all the rows, with any interactions that help. Leave out by.")
        require(target is not None, "auto chooses the formula, so give a target in its place.")
        require(solver is None, "auto chooses the penalties, so leave out the solver.")
        require(missing != "impute", 'auto fills gaps with "typical" values, so leave out missing="impute".')
    estimator = Shrinkage() if auto else solver or LeastSquares()
    if target is not None:
        missing = missing or ("typical" if auto else "drop" if by else "impute")

    request = FitRequest(
        settings=TrainingSettings(estimator, CovarianceSpec.from_option(se), holdout, cv, seed),
        timing=TimeOptions(time, panel),
        missing=missing or "drop",
        weights=weights,
        frequencies=frequencies,
        clusters=normalize_column_names(cluster),
        by=normalize_column_names(by),
        auto=auto,
    )
    source = open_data(data)
    inputs = InputFiles.from_source(source)
    if target is None:
        result = source.read(partial(fit_formula, request, formula))
    else:
        from leastwise.api.targeted import fit_target

        result = source.read(partial(fit_target, request, target, normalize_column_names(exclude)))
    result = strip_remark_directories(result, source)

    call_arguments: dict[str, object] = {
        "by": by,
        "weights": weights,
        "frequencies": frequencies,
        "missing": missing,
        "cluster": cluster,
        "time": time,
        "panel": panel,
        "holdout": holdout,
        "cv": cv,
        "seed": seed,
        "se": None if se == "classical" else se,
        "solver": solver,
    }
    arguments = "".join(f", {name}={value!r}" for name, value in call_arguments.items() if value)
    arguments += ", time=False" if time is False else ""
    if auto:
        arguments += f", exclude={list(normalize_column_names(exclude))!r}" if exclude else ""
        return Model(result, f"lw.fit(data, target={target!r}, auto=True{arguments})", inputs)
    return create_model(result, f"lw.fit({result.design.spec.formula!r}, data{arguments})", inputs)


@guard_function
def rolling(
    formula: str,
    data: Any,
    *,
    window: int | None,
    time: str | Sequence[str] | Literal[False] | None = None,
    panel: str | None = None,
    count: WindowUnit | None = None,
    min_rows: int = 1,
    weights: str | None = None,
    output: PathLike | None = None,
) -> Any:
    """Fit each window: return any panel, the time or row that ends it, estimates, standard errors, r2, sigma and n.

    window: how many periods or rows each has. With None, each has all up to its end.
    time, panel: as in `fit`. Windows stay within a panel's series; with no time, the rows are taken as they come.
    count: "periods", the default where the times keep a calendar, or usable "rows".
    min_rows: a window with fewer rows, as after a gap, gets no fit.
    output: a file to write the table to. The result then counts the rows, and has the notes.
    """
    from leastwise.fitting.rolling import RollingResult, fit_rolling_windows

    require(isinstance(formula, str), 'The formula comes first, as in rolling("y ~ x", data, window=60).')
    source = open_data(data)

    def fit_windows(reader: Reader) -> RollingResult:
        check_ambiguous_names(formula, reader.header.names)
        timed = resolve_timeline(bind_formula(formula, reader, weights), reader, TimeOptions(time, panel), True, False)
        result = fit_rolling_windows(timed.spec, wrap_series_reader(reader, timed.spec), window, count, min_rows)
        return result._replace(notes=(*timed.notes, *result.notes))

    table, first_result, notes = source.read(fit_windows)
    return table if output is None else replace(write_table(table, first_result, output, source.paths), notes=notes)


@guard_function
def source(data: Any, **options: Any) -> Source:
    """Return `data` with options for reading it, to be passed wherever data is.

    The file: sheet, encoding, separator, quotes; query or table, for a database URL.
    Its rows: skip_rows, header, row_names, skip_footer, keep_totals.
    Its cells: decimal ("." or ","), date_order ("dmy" or "mdy"), clock ("h:mm" or "m:ss"), latest_year,
        missing_values (a list), types ({column: "number", "date" or "text"}).
    The work: batch_rows, threads.
    """
    known = [field.name for field in fields(ReadOptions)]
    for name in options.keys() - known:
        raise LeastwiseError(f"There is no option {name!r}. {suggest_names(name, known, 'options')}")
    opened = open_source(data, ReadOptions(**options))
    for table in opened.engine.tables:
        table.copy_shared_buffers()
    return replace(opened, paths=[path.absolute() for path in opened.paths])  # the working directory may change


@guard_function
def load(path: PathLike) -> Model | Any:
    """Open the `Model` or `GroupedModel` that `save` wrote."""
    from leastwise.storage import model_file

    return create_model(model_file.load_model(path), inputs=InputFiles(model_paths=resolve_paths([path])))


@guard_function
def explore(data: Any, target: str | None = None, *, exclude: Sequence[str] = ()) -> Exploration:
    """Describe each column, ranked by its correlation with `target`, and list the strongly correlated pairs."""

    from leastwise.analysis import exploration, targets
    from leastwise.report import overviews

    def explore_table(reader: Reader) -> exploration.ExplorationResult:
        response = None if target is None else targets.parse_target(reader.header, target)
        result, _ = exploration.explore_table(reader, response, normalize_column_names(exclude))
        return result

    return overviews.Exploration(**vars(open_data(data).read(explore_table)))


def write_workbook(tables: Mapping[str, pl.DataFrame], path: PathLike) -> None:
    """Write tables to an .xlsx file, each on a sheet with the title given. It must not have been read as data."""
    are_tables = isinstance(tables, Mapping) and all(isinstance(frame, pl.DataFrame) for frame in tables.values())
    require(
        are_tables and tables, 'Give each table a title, as in write_workbook({"Means": model.means("city")}, path).'
    )
    sheets.write_sheets({str(title): table for title, table in tables.items()}, path, INPUT_WORKBOOKS.copy())


@guard_function
def compare(
    *models: Model,
    names: Sequence[str] | None = None,
    keep: str | Sequence[str] | None = None,
    drop: str | Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    stars: bool | Sequence[float] = False,
) -> Comparison:
    """Set models side by side, with an F test between neighbours where one is valid.

    keep, drop: the coefficients or whole terms to show, in this order, or to hide. * stands for any text.
    labels: what to call coefficients, targets, effects and clusters.
    stars: True for p below 0.1, 0.05 and 0.01; or other such values.
    """
    from leastwise.analysis import comparison
    from leastwise.report import comparisons

    names = [f"model {i}" for i in range(1, len(models) + 1)] if names is None else list(map(str, names))
    require(
        not any(isinstance(candidate, GroupedModel) for candidate in models),
        "Compare single groups: model[a], model[b].",
    )
    require(
        models and all(isinstance(candidate, Model) for candidate in models),
        "Give the models one by one: compare(a, b).",
    )
    require(len(set(names)) == len(names) == len(models), "Give each model a name of its own.")
    if isinstance(stars, bool):
        stars = comparisons.DEFAULT_STAR_THRESHOLDS if stars else ()
    require(isinstance(stars, list | tuple), "stars takes True, or p-values such as (0.05, 0.01).")
    style = comparisons.ComparisonStyle(
        normalize_column_names(keep), normalize_column_names(drop), labels or {}, tuple(sorted(stars, reverse=True))
    )
    result = comparison.compare_fits([model._fit for model in models], names)
    input_paths = frozenset(path for model in models for path in model._inputs.paths)
    return comparisons.Comparison(**vars(result), style=style, _input_paths=input_paths)

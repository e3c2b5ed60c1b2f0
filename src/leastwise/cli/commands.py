"""The commands."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import leastwise.api as lw
from leastwise.api.model import check_report_name
from leastwise.cli.argument_redaction import RedactingGroup, format_fit_command
from leastwise.cli.option_groups import InputOptions, OutputOptions, expand_option_groups, make_option
from leastwise.cli.output import compute_sections, format_section, print_json, print_model, show_progress
from leastwise.cli.solver_options import SolverOptions
from leastwise.covariance.covariance_spec import DriscollKraay, HacSpec, NeweyWest
from leastwise.design.model_spec import MissingPolicy
from leastwise.design.time.timeline import WindowUnit
from leastwise.errors import require
from leastwise.files import check_output
from leastwise.formatting import escape_unprintable, format_count, format_number
from leastwise.report import sheets
from leastwise.report.views import format_bullets, format_metrics
from leastwise.sources.names import deduplicate_names
from leastwise.sources.opening import open_on_cluster
from leastwise.sources.source import Source
from leastwise.sources.writing import WriteResult

app = typer.Typer(
    cls=RedactingGroup,
    help="Find how one column of a table goes with the others, and predict it (multiple linear regression).\n\n"
    "To start: leastwise fit table.csv --target COLUMN --auto --report report.html",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_DATA_HELP = "Files or patterns, a database URL, or - for standard input"
Data = Annotated[list[str], typer.Argument(metavar="DATA...", help=f"{_DATA_HELP}.")]
ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="A file from fit --save.")]
Json = Annotated[bool, make_option(None, "Print JSON.", "--json")]
Output = Annotated[
    str,
    make_option(None, "A .csv, .tsv, .xlsx, .parquet or .arrow file; by default, CSV is printed.", "--output", "-o"),
]
Times = Annotated[list[str] | None, make_option(None, "The column of periods; twice, for a year and a month.")]
Panel = Annotated[str | None, make_option(None, "The column that tells several series apart.")]
NoTime = Annotated[bool, make_option(None, "Do not take the table for a series.", "--no-time")]
Weights = Annotated[str | None, make_option(None, "A column of precision weights.")]
Group = Annotated[list[str] | None, make_option(None, "One group of a --by model; a label for each column.")]
Exclude = Annotated[list[str] | None, make_option(None, "A column that --target should not use. Repeatable.")]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"leastwise {version('leastwise')}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[bool, make_option(None, "Print the version.", "--version", callback=_print_version)] = False,
) -> None:
    pass


def _open_source(data: list[str], input_options: InputOptions) -> Source:
    return input_options.open_source(data[0] if len(data) == 1 else data)


def _load_model(path: Path, group: list[str] | None) -> lw.Model | Any:
    model = lw.load(path)
    if isinstance(model, lw.GroupedModel) and group:
        return model[group]
    require(not group, "--group goes with a model from fit --by.")
    return model


def _print_messages(*messages: str) -> None:
    if messages:
        print(format_bullets(messages), file=sys.stderr)


def _describe_output(written: WriteResult, output: str, missing_reason: str) -> list[str]:
    messages = [] if output == "-" else [f"Wrote {format_count(written.rows, 'row')} to {output}."]
    if written.unanswered:
        messages.append(f"{written.unanswered:,} of {format_count(written.rows, 'row')} {missing_reason}.")
    if written.doubtful:
        messages.append(
            f"{written.doubtful:,} of {format_count(written.rows, 'row')} got a caution, in the last column."
        )
    return messages


def _check_outputs(
    inputs: Sequence[Path], extra_outputs: Sequence[Path], save: Path | None = None, report: Path | None = None
) -> None:
    """Validate the output paths before the computation starts."""
    targets = [check_output(path, inputs) for path in (*extra_outputs, save, report) if path]
    require(len(set(targets)) == len(targets), "Give each output a different file.")
    if report:
        check_report_name(report)
    if save:
        from leastwise.storage.model_file import check_model_output

        check_model_output(save, inputs)


def _print_written_paths(*paths: Path | None) -> None:
    _print_messages(*(f"Wrote {path}." for path in paths if path))


def _parse_time_options(time: list[str] | None, no_time: bool) -> list[str] | Literal[False] | None:
    require(not (time and no_time), "Give either --time or --no-time.")
    return False if no_time else time


def _parse_se_options(se: str, lags: int | None) -> str | HacSpec:
    lagged_types = {"neweywest": NeweyWest, "driscollkraay": DriscollKraay}
    if lagged_type := lagged_types.get(se.lower().replace("-", "")):
        return lagged_type(lags)
    require(lags is None, "--lags goes with --se newey-west or driscoll-kraay.")
    return se.upper() if se.startswith("hc") else se


@app.command()
@expand_option_groups
def fit(
    context: typer.Context,
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="DATA... 'FORMULA'", help=f"{_DATA_HELP}; then, say, 'y ~ a + b' or 'y ~ a | firm'."),
    ],
    *,
    target: Annotated[
        str | None,
        make_option(None, "In place of a formula: fit this column, or 'log(column)', on all sensible others."),
    ] = None,
    auto: Annotated[
        bool, make_option(None, "With --target: choose curves, interactions and penalties too.", "--auto")
    ] = False,
    by: Annotated[list[str] | None, make_option(None, "A column whose groups each get a fit. Repeatable.")] = None,
    exclude: Exclude = None,
    weights: Weights = None,
    frequencies: Annotated[
        str | None, make_option(None, "A column that says how many rows each row stands for.")
    ] = None,
    missing: Annotated[MissingPolicy | None, make_option(None, "What to do about gaps.")] = None,
    se: Annotated[
        str, make_option(None, "Standard errors: classical, HC0 to HC3, newey-west or driscoll-kraay.")
    ] = "classical",
    lags: Annotated[int | None, make_option(None, "For newey-west or driscoll-kraay.")] = None,
    cluster: Annotated[list[str] | None, make_option(None, "A column to cluster errors by. Once or twice.")] = None,
    time: Times = None,
    panel: Panel = None,
    no_time: NoTime = False,
    holdout: Annotated[float | None, make_option(None, "Score on this share of the rows, held out.")] = None,
    cv: Annotated[int | None, make_option(None, "Score by cross-validation with this many folds.")] = None,
    seed: Annotated[int, make_option(None, "For shuffling the folds (0).")] = 0,
    dask: Annotated[str | None, make_option(None, "The address of a Dask scheduler, for Parquet files.")] = None,
    save: Annotated[Path | None, make_option("Output", "Write the model to this JSON file.")] = None,
    report: Annotated[Path | None, make_option("Output", "Write a report to this .html or .xlsx file.")] = None,
    check: Annotated[bool, make_option("Output", "Test the assumptions.", "--check")] = False,
    output_options: OutputOptions,
    solver_options: SolverOptions,
    input_options: InputOptions,
) -> None:
    """Fit a model, and print it."""
    *data, formula = [*arguments, None] if target else arguments
    if data and "~" in str(data[0]) and "~" not in str(formula or "~") and not Path(str(data[0])).expanduser().exists():
        formula, *data = arguments  # the order of the Python call
    require(data, "Give the data and then a formula, such as 'price ~ area', or --target COLUMN.")
    require(
        not target or not any(" ~ " in str(argument) for argument in data),
        "Give either a formula or --target, not both.",
    )
    errors = _parse_se_options(se, lags)
    if by:
        require(not check, "--check is for one model. Save one group's with show --group, and check it on its rows.")
        output_options.check_for_groups()
    with show_progress(), ExitStack() as stack:
        paths = list(map(str, data))
        if dask:
            frame, files = stack.enter_context(open_on_cluster(dask, paths))
            source = replace(input_options.open_source(frame), paths=files)
        else:
            source = _open_source(paths, input_options)
        _check_outputs(source.paths, output_options.outputs, save, report)
        model = lw.fit(
            formula,
            source,
            target=target,
            auto=auto,
            by=by,
            exclude=exclude or (),
            weights=weights,
            frequencies=frequencies,
            missing=missing,
            se=errors,
            cluster=cluster,
            time=_parse_time_options(time, no_time),
            panel=panel,
            holdout=holdout,
            cv=cv,
            seed=seed,
            solver=solver_options.build_estimator(),
        )
        sections = compute_sections(model, output_options) | ({"check": model.check(source)} if check else {})
        if save:
            model.save(save)
        if report:
            model.report(
                source, report, level=output_options.level, command=format_fit_command(context, paths, formula)
            )
    print_model(model, output_options, sections)
    _print_written_paths(save, report, *output_options.outputs)


@app.command()
@expand_option_groups
def rolling(
    arguments: Annotated[list[str], typer.Argument(metavar="DATA... 'FORMULA'", help=f"{_DATA_HELP}; then a formula.")],
    *,
    window: Annotated[int | None, make_option(None, "The periods or rows in each; without it, all so far.")] = None,
    counted: Annotated[
        WindowUnit | None, make_option(None, "What --window counts; periods, if there are any.", "--count")
    ] = None,
    time: Times = None,
    panel: Panel = None,
    no_time: NoTime = False,
    weights: Weights = None,
    min_rows: Annotated[int, make_option(None, "The fewest rows with which a window gets a fit.")] = 1,
    output: Output = "-",
    input_options: InputOptions,
) -> None:
    """Fit a moving window, for a row of coefficients at each step."""
    *data, formula = arguments
    require(data, "Give the data and then a formula, such as 'stock ~ market'.")
    with show_progress():
        written = lw.rolling(
            formula,
            _open_source(data, input_options),
            window=window,
            time=_parse_time_options(time, no_time),
            panel=panel,
            count=counted,
            min_rows=min_rows,
            weights=weights,
            output=output,
        )
    _print_messages(*written.notes, *_describe_output(written, output, "had too few rows in their window"))


@app.command()
@expand_option_groups
def predict(
    model: ModelFile,
    data: Data,
    *,
    output: Output = "-",
    interval: Annotated[
        Literal["confidence", "prediction", "calibrated"] | None, make_option(None, "Add lower and upper limits.")
    ] = None,
    level: Annotated[float, make_option(None, "Of the interval (0.95).")] = 0.95,
    scale: Annotated[Literal["data", "model"], make_option(None, "model leaves a log target as a log.")] = "data",
    mean: Annotated[bool, make_option(None, "Add the mean, for totals of a log target.", "--mean")] = False,
    contributions: Annotated[bool, make_option(None, "Add what each term contributes.", "--contributions")] = False,
    input_options: InputOptions,
) -> None:
    """Add a prediction to each row."""
    loaded, source = lw.load(model), _open_source(data, input_options)
    with show_progress():
        written = loaded.predict(
            source,
            interval,
            level=level,
            scale=scale,
            mean=mean,
            contributions=contributions,
            output=output,
        )
    _print_messages(*written.notes, *_describe_output(written, output, "got no prediction; the last column says why"))


@app.command()
@expand_option_groups
def forecast(
    model: ModelFile,
    data: Data,
    *,
    steps: Annotated[int, make_option(None, "How many periods (12).")] = 12,
    future: Annotated[str | None, make_option(None, "A file with the other columns' coming values.")] = None,
    level: Annotated[float, make_option(None, "Of the interval (0.95).")] = 0.95,
    output: Output = "-",
    input_options: InputOptions,
) -> None:
    """Continue a series."""
    loaded, source = lw.load(model), _open_source(data, input_options)
    with show_progress():
        written = loaded.forecast(
            source,
            steps,
            future=future
            and replace(input_options, sheet=None, query=None, table=None, types=None).open_source(future),
            level=level,
            output=output,
        )
    _print_messages(*_describe_output(written, output, "got no forecast; the last column says why"))


@app.command()
@expand_option_groups
def evaluate(model: ModelFile, data: Data, *, as_json: Json = False, input_options: InputOptions) -> None:
    """Score a model on rows whose target is known."""
    loaded, source = lw.load(model), _open_source(data, input_options)
    with show_progress():
        metrics = loaded.evaluate(source)
    if as_json:
        print_json(asdict(metrics))
    else:
        print(format_metrics(metrics))
    if not as_json and not metrics.pinball:
        print(
            f"Cost J {format_number(metrics.cost)}; guessing the mean has RMSE {format_number(metrics.baseline_rmse)}"
        )
    _print_messages(*metrics.notes, *filter(None, [metrics.dominant]))


@app.command()
@expand_option_groups
def show(
    models: Annotated[list[Path], typer.Argument(metavar="MODEL...", help="Files from fit --save.")],
    *,
    style: Annotated[
        Literal["markdown", "latex", "html"] | None, make_option(None, "As a table for a document.", "--format")
    ] = None,
    keep: Annotated[
        list[str] | None, make_option("Table", "A term to show; * stands for any text. Repeatable.")
    ] = None,
    drop: Annotated[list[str] | None, make_option("Table", "A term to hide. Repeatable.")] = None,
    label: Annotated[list[str] | None, make_option("Table", "NAME=TEXT, to show in its place. Repeatable.")] = None,
    stars: Annotated[bool, make_option("Table", "Mark p below 0.1, 0.05 and 0.01.", "--stars")] = False,
    group: Group = None,
    save: Annotated[Path | None, make_option("Output", "Write that group's model to this JSON file.")] = None,
    output_options: OutputOptions,
) -> None:
    """Print a saved model, or several side by side."""
    loaded = [_load_model(path, group) for path in models]
    _check_outputs(models, output_options.outputs, save)
    require(not save or (group and len(loaded) == 1), "--save goes with --group, and one model.")
    if save:
        loaded[0].save(save)
        _print_written_paths(save)
    if len(loaded) == 1 and not (style or keep or drop or label or stars):
        print_model(loaded[0], output_options, compute_sections(loaded[0], output_options))
        _print_written_paths(*output_options.outputs)
        return
    require(
        output_options == OutputOptions(output_options.as_json, tables=output_options.tables),
        "Those options need a single model, and no --format or table options.",
    )
    require(
        not output_options.as_json or not (style or keep or drop or label or stars),
        "--json has no format or table options.",
    )
    require(all("=" in assignment for assignment in label or ()), "Write --label as in --label 'tax=Beer tax'.")
    names = deduplicate_names(path.stem for path in models)
    labels = dict(assignment.split("=", 1) for assignment in label or ())
    comparison = lw.compare(*loaded, names=names, keep=keep, drop=drop, labels=labels, stars=stars)
    if output_options.tables:
        comparison.to_excel(output_options.tables)
        _print_written_paths(*output_options.outputs)
    if output_options.as_json:
        print_json({name: value for name, value in vars(comparison).items() if name not in ("style", "_input_paths")})
    else:
        print(getattr(comparison, f"to_{style}")() if style else comparison)


@app.command()
@expand_option_groups
def explore(
    data: Data,
    *,
    target: Annotated[str | None, make_option(None, "The column to rank the others against.")] = None,
    exclude: Exclude = None,
    as_json: Json = False,
    tables: Annotated[Path | None, make_option(None, "Write what is printed to this .xlsx file too.")] = None,
    input_options: InputOptions,
) -> None:
    """Describe the columns of a table."""
    source = _open_source(data, input_options)
    with show_progress():
        exploration = lw.explore(source, target, exclude=exclude or ())
    if tables:
        sheets.write_sheets({"Columns": exploration.columns, "Pairs": exploration.pairs}, tables, source.paths)
    if as_json:
        print_json(vars(exploration))
    else:
        print(exploration)
    _print_messages(*exploration.notes, *exploration.choices)
    _print_written_paths(tables)


@app.command()
@expand_option_groups
def check(model: ModelFile, data: Data, *, as_json: Json = False, input_options: InputOptions) -> None:
    """Test a model's assumptions on its training rows."""
    with show_progress():
        result = lw.load(model).check(_open_source(data, input_options))
    if as_json:
        print_json(result)
    else:
        print(format_section(result))


@app.command()
@expand_option_groups
def influence(model: ModelFile, data: Data, *, output: Output = "-", input_options: InputOptions) -> None:
    """Add leverage and influence to each training row."""
    with show_progress():
        written = lw.load(model).influence(_open_source(data, input_options), output=output)
    _print_messages(*_describe_output(written, output, "had been left out of the fit"))


@app.command()
@expand_option_groups
def update(
    model: ModelFile,
    more: Annotated[list[str], typer.Argument(metavar="DATA...", help="New rows; or other models, with --merge.")],
    *,
    save: Annotated[
        Path | None, make_option("Output", "Write the new model here, which may be MODEL.", "--save", "-o")
    ] = None,
    merge: Annotated[bool, make_option(None, "DATA are model files of the same formula.", "--merge")] = False,
    se: Annotated[
        Literal["classical"] | None, make_option(None, "Give up robust errors, which need the old rows.")
    ] = None,
    output_options: OutputOptions,
    input_options: InputOptions,
) -> None:
    """Add rows to a saved model, without its old rows."""
    require(
        not merge or input_options == InputOptions(), "Options for reading do not go with --merge, which reads no rows."
    )
    updated = lw.load(model)
    # `save` may replace a model
    _check_outputs([model, *map(Path, more)] if merge else [model], output_options.outputs)
    with show_progress():
        for addition in map(lw.load, more) if merge else [_open_source(more, input_options)]:
            _check_outputs(addition.paths if isinstance(addition, Source) else (), output_options.outputs, save)
            updated = updated.update(addition, se=se)
    sections = compute_sections(updated, output_options)
    if save:
        updated.save(save)
    print_model(updated, output_options, sections)
    _print_messages(f"Wrote {save}." if save else "Nothing was saved: add --save FILE to keep the new model.")
    _print_written_paths(*output_options.outputs)


@app.command()
@expand_option_groups
def export(
    model: ModelFile,
    sql: Annotated[str, make_option(None, "The dialect: sqlite, postgres or duckdb.")],
    table: Annotated[str, make_option(None, "The table to score.")],
    name: Annotated[str, make_option(None, "Of the new column (prediction).")] = "prediction",
    mean: Annotated[bool, make_option(None, "Give the mean of a log target, not its median.", "--mean")] = False,
    group: Group = None,
) -> None:
    """Print a model as a SQL query."""
    query = _load_model(model, group).to_sql(table, sql, name=name, mean=mean)
    if group:
        _print_messages("The query scores every row as one of that group. Filter the table to its rows.")
    if sys.stdout.isatty() and (escaped_query := "\n".join(map(escape_unprintable, query.split("\n")))) != query:
        _print_messages(
            "A name has control characters, which are spelt out here. For a query that runs, send it to a file."
        )
        query = escaped_query
    sys.stdout.buffer.write(f"{query};\n".encode())

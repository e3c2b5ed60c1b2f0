"""`GroupedModel`: a fit for each group."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import polars as pl
lazy from matplotlib.figure import Figure

from leastwise.analysis import group_tables as tables
from leastwise.analysis.influence import RowChecksums, check_training_rows
from leastwise.api.arguments import guard_methods
from leastwise.api.inputs import NO_INPUT_FILES, InputFiles, open_data
from leastwise.api.model import Model, check_report_name
from leastwise.covariance.sandwich import reduce_residual_blocks
from leastwise.design.time.series_reader import wrap_series_reader
from leastwise.errors import LeastwiseError, require
from leastwise.files import PathLike, check_output, reject_password, write_atomically
from leastwise.fitting.fit import FitResult
from leastwise.fitting.grouped_fitting import extract_group_fit
from leastwise.fitting.metrics import ValidationMetrics
from leastwise.fitting.scoring import Evaluation
from leastwise.formatting import format_list, quote_text, suggest_names
from leastwise.report import group_views as views
from leastwise.report import sheets
from leastwise.results.group_fits import GroupFits
from leastwise.results.inference import check_level
from leastwise.sources.names import normalize_string
from leastwise.sources.parsing import numbers
from leastwise.sources.reader import Reader


class SingleGroupRequiredError(LeastwiseError, AttributeError):
    """An attribute of `Model` was accessed on a `GroupedModel`."""


@guard_methods
class GroupedModel:
    """A linear model for each group. `model[group]` is one group's, with all that any `Model` has."""

    def __init__(
        self, fit: FitResult, groups: GroupFits, origin: str | None = None, inputs: InputFiles = NO_INPUT_FILES
    ) -> None:
        self._fit, self._groups, self._origin, self._inputs = fit, groups, origin, inputs

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return views.render_html(self._fit, self._groups)

    def __len__(self) -> int:
        return len(self._groups)

    def __iter__(self) -> Iterator[Any]:
        """Go over the groups' labels, which are tuples if several columns make them."""
        labels = pl.DataFrame(self._groups.names)
        return iter(labels.to_series()) if labels.width == 1 else labels.iter_rows()

    def __contains__(self, group: object) -> bool:
        return _normalize_group_labels(group) in self._group_indices

    def __getitem__(self, group: object) -> Model:
        labels, by = _normalize_group_labels(group), self._fit.design.spec.groups
        require(len(labels) == len(by), f"A group has a label for {format_list(by)}, in that order.")
        if labels not in self._group_indices:
            for label in labels:
                reject_password("group", label)
            hint = suggest_names(", ".join(labels), map(", ".join, self._group_indices), "groups")
            raise LeastwiseError(f"There is no group {quote_text(', '.join(labels))}. {hint}")
        # Saving one group over the model file would lose the other groups, so that file counts as data.
        inputs = InputFiles(data_paths=self._inputs.paths)
        return Model(extract_group_fit(self._fit, self._groups, self._group_indices[labels]), inputs=inputs)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Model, name):
            raise AttributeError(f"'GroupedModel' object has no attribute {name!r}")
        raise SingleGroupRequiredError(
            f"{name} is for one model, but this has one for each group. Choose one, as in model[group].{name}; on the "
            "command line, with --group LABEL to export, or to show and --save."
        )

    def summary(self) -> str:
        return views.render_text(self._fit, self._groups)

    @property
    def formula(self) -> str:
        return self._fit.design.spec.formula

    @cached_property
    def groups(self) -> pl.DataFrame:
        """A row for each group: its labels, n, r2, rmse, sigma and note."""
        return tables.tabulate_group_statistics(self._groups)

    @cached_property
    def notes(self) -> tuple[str, ...]:
        return tables.collect_grouped_fit_notes(self._fit, self._groups)

    @property
    def validation(self) -> ValidationMetrics | None:
        """The scores of all the groups' fits together on held-out rows, if `holdout` or `cv` was given."""
        return self._fit.validation

    def coefficients(self, level: float = 0.95) -> pl.DataFrame:
        """Return the group's labels, term, estimate, std_error, t, p, lower and upper."""
        return tables.tabulate_group_coefficients(self._groups, level)

    def variation(self) -> pl.DataFrame:
        """Return how each coefficient varies over the groups, and how much of that is beyond chance."""
        return tables.tabulate_heterogeneity(self._fit, self._groups)

    def predict(
        self,
        data: Any,
        interval: str | None = None,
        *,
        level: float = 0.95,
        scale: str = "data",
        mean: bool = False,
        contributions: bool = False,
        output: PathLike | None = None,
    ) -> Any:
        """Predict each row by its own group's fit, as `Model.predict` does."""
        require(not mean, "A fit for each group gives no mean of a transformed target. Fit one group's rows for that.")
        require(not contributions, "Contributions are from one model's baseline, so choose a group for them.")
        require(interval != "calibrated", "Held-out errors differ by group, so ask for a prediction interval.")
        return Model(self._fit, inputs=self._inputs).predict(data, interval, level=level, scale=scale, output=output)

    def evaluate(self, data: Any) -> Evaluation:
        """Score the predictions for rows whose target is known."""
        return Model(self._fit).evaluate(data)

    def plot(self, term: str, *, level: float = 0.95) -> Figure:
        """Draw the groups' estimates of one coefficient, in order."""
        from leastwise.report.group_page import plot_group_estimates

        check_level(level)
        return plot_group_estimates(self._fit, self._groups, term, level)

    def report(self, data: Any, path: PathLike, *, level: float = 0.95, command: str | None = None) -> None:
        """Write a page on how the estimates vary; or, if `path` ends in .xlsx, a workbook of them all."""
        from leastwise.report.group_page import render_group_page

        source, fit = open_data(data), self._fit
        is_workbook = check_report_name(path) == ".xlsx"
        input_paths = [*self._inputs.paths, *source.paths]
        check_output(path, input_paths)
        check_level(level)

        def check_rows(reader: Reader) -> None:
            pooled = replace(fit.predictor, groups=None)
            rows = wrap_series_reader(reader, fit.design.spec)
            check_training_rows(
                pooled, reduce_residual_blocks(pooled, fit.build_training_dataset(rows), RowChecksums.from_block)
            )

        source.read(check_rows)
        if is_workbook:
            sheets.write_sheets(views.build_sheets(fit, self._groups, level), path, input_paths)
            return
        report_command = command or f'{self._origin or "lw.load(file)"}.report(data, "report.html", level={level})'
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(render_group_page(fit, self._groups, report_command, level), encoding="utf-8")

    def to_dict(self) -> dict[str, Any]:
        """Return the results as plain data, ready for JSON. What is undefined is None."""
        return {
            "formula": self.formula,
            "by": list(self._fit.design.spec.groups),
            "standard_errors": {"kind": self._fit.covariance_type.value},
            "variation": self.variation().to_dicts(),
            "groups": self.groups.to_dicts(),
            "coefficients": self.coefficients().to_dicts(),
            "rows": asdict(self._fit.row_counts),
            "validation": self.validation.to_dict() if self.validation else None,
            "notes": list(self.notes),
        }

    def save(self, path: PathLike) -> None:
        Model(self._fit, inputs=self._inputs).save(path)

    @cached_property
    def _group_indices(self) -> dict[tuple[str, ...], int]:
        labels = pl.DataFrame(self._groups.names).cast(pl.String)
        return {row: index for index, row in enumerate(labels.iter_rows())}


def create_model(
    fit: FitResult, origin: str | None = None, inputs: InputFiles = NO_INPUT_FILES
) -> Model | GroupedModel:
    groups = fit.predictor.groups
    return Model(fit, origin, inputs) if groups is None else GroupedModel(fit, groups, origin, inputs)


def _normalize_group_labels(group: object) -> tuple[str, ...]:
    def format_label(label: object) -> str:
        if isinstance(label, bool | np.bool_):
            return str(int(label))
        if isinstance(label, float | np.floating):
            return str(numbers.format_labels(pl.Series([float(str(label))]))[0])
        return normalize_string(str(label))

    return tuple(map(format_label, group if isinstance(group, tuple | list) else [group]))

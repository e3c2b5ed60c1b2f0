"""Naive baselines for a time series' held-out rows: lagged values of the target."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from leastwise.design.model_spec import ModelSpec
from leastwise.design.rows import DesignBatch
from leastwise.design.time.series_reader import SeriesReader
from leastwise.formula.derived import MAX_LAG_PERIODS, get_origin, shift_expr
from leastwise.formula.evaluate import Evaluator, invert_response
from leastwise.formula.response_inversion import find_unknown_column
from leastwise.formula.tree import Expr
from leastwise.numerics.double_double import to_float64
from leastwise.sources.batch import Batch, ReadRequest
from leastwise.sources.dataset import Dataset


@dataclass(frozen=True, eq=False)
class NaiveBaselines:
    spec: ModelSpec
    request: ReadRequest  # for the columns of the model and of the baselines
    baselines: Mapping[str, Expr]  # keyed by description

    @classmethod
    def from_spec(cls, spec: ModelSpec, dataset: Dataset) -> NaiveBaselines:
        period = spec.timeline and spec.timeline.period
        if not period or not isinstance(dataset, SeriesReader) or dataset.has_duplicate_periods:
            return cls(spec, spec.build_request(), {})
        target = invert_response(spec.response).subject
        lags = {f"the value a {cycle} before": lag for cycle, lag in period.cycles.items() if lag <= MAX_LAG_PERIODS}
        # A target with a lead is observed only `spec.lead` periods later.
        min_lag = max(spec.lead, 1)
        lags = {"the last value": min_lag} | {name: lag for name, lag in lags.items() if lag > min_lag}
        baselines = {name: shift_expr(target, lag) for name, lag in lags.items()}
        if (
            level_column := find_unknown_column(target)
        ) and spec.lags.keys() & target.columns:  # a change in that column
            baselines = {name: _substitute_lag(target, level_column, lag) for name, lag in lags.items()}
            baselines["the last change"] = shift_expr(target, 1)
        if any(node.text in spec.transform_state for node in target.walk() if node.args):
            baselines = {}
        origins = [
            get_origin(node) for baseline in baselines.values() for node in baseline.walk() if node.op == "column"
        ]
        return cls(spec, dataset.with_lags(spec.build_request(), origins), baselines)

    def select_model_columns(self, batch: Batch) -> Batch:
        return replace(batch, columns={name: batch.columns[name] for name in self.spec.build_request().column_types})

    def compute_values(self, batch: Batch, rows: DesignBatch) -> dict[str, np.ndarray]:
        names = {name for baseline in self.baselines.values() for name in baseline.columns}
        evaluator = Evaluator({name: batch.columns[name].to_numpy()[rows.index] for name in names}, {})
        return {name: to_float64(evaluator.evaluate(baseline)) for name, baseline in self.baselines.items()}


def _substitute_lag(expr: Expr, name: str, lag: int) -> Expr:
    """Return `expr` with the column `name` replaced by its value `lag` periods earlier."""
    if expr.op == "column":
        return shift_expr(expr, lag) if expr.value == name else expr
    return Expr(expr.op, *(_substitute_lag(arg, name, lag) for arg in expr.args), number=expr.number)

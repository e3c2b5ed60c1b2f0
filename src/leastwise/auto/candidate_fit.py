"""One formula, fitted by shrinkage to the sample."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from leastwise.auto.in_memory_sample import InMemorySample
from leastwise.design.keys import TARGET, ColumnKey
from leastwise.design.model_spec import ModelSpec
from leastwise.design.rows import DesignBatch
from leastwise.design.selection import build_training_rows
from leastwise.estimators.shrinkage import ShrinkageFit
from leastwise.formula.terms import Term
from leastwise.numerics.double_double import to_float64
from leastwise.results.predictor import Predictor
from leastwise.sources.dataset import ValueRange
from leastwise.sufficient_statistics.accumulation import compute_sufficient_statistics
from leastwise.sufficient_statistics.normal_equations import NormalEquations

_CHANCE_EVIDENCE_PER_DF = 4.0  # evidence, for each degree of freedom
_MAX_GROWTH_FACTOR = 3.0  # of a series whose log is fitted


@dataclass(frozen=True, eq=False)
class CandidateFit:
    """A candidate formula's shrinkage fit on `sample`."""

    sample: InMemorySample
    shrinkage_fit: ShrinkageFit

    @classmethod
    def fit_spec(
        cls, spec: ModelSpec, sample: InMemorySample, caution: float, warm_start: ShrinkageFit | None
    ) -> CandidateFit:
        (statistics,) = compute_sufficient_statistics(spec, sample, extended=False).summaries[0].values()
        return cls(sample, ShrinkageFit.fit_equations(NormalEquations.from_statistics(statistics), caution, warm_start))

    @property
    def spec(self) -> ModelSpec:
        return self.shrinkage_fit.equations.statistics.spec

    @property
    def gcv_error(self) -> float:
        """The generalised cross-validation estimate of the squared error, as a fraction of the target's variance."""
        last, row_count = self.shrinkage_fit.iterate, self.shrinkage_fit.equations.rows
        return last.noise * row_count / max(row_count - last.freedom.sum(), 1.0)

    @cached_property
    def predictor(self) -> Predictor:
        return self.shrinkage_fit.build_result().predictor

    def get_evidence(self, term: Term, is_nonlinear: bool = False) -> float:
        return self._evidence_by_term.get((term, is_nonlinear), 0.0)

    @cached_property
    def _evidence_by_term(self) -> dict[tuple[Term, bool], float]:
        """The evidence for each component. Of two collinear columns, either can be dropped but not both, so explaining
        far more variance than chance also counts.
        """
        shrinkage_fit = self.shrinkage_fit
        signal_to_noise = (
            shrinkage_fit.variance_fractions
            * shrinkage_fit.equations.rows
            / (shrinkage_fit.iterate.noise * shrinkage_fit.cautions)
        )
        evidence = np.maximum(
            shrinkage_fit.evidence, signal_to_noise / 2 - _CHANCE_EVIDENCE_PER_DF * (1 + shrinkage_fit.iterate.freedom)
        )
        return dict(zip((component.name for component in shrinkage_fit.components), evidence.tolist(), strict=True))

    def compute_column_importances(self) -> dict[str, float]:
        """Return, for each column, the variance of its terms' contributions to the predictions."""
        totals = dict.fromkeys(self.spec.predictors, 0.0)
        for component, variance in zip(
            self.shrinkage_fit.components, self.shrinkage_fit.variance_fractions.tolist(), strict=True
        ):
            for factor in component.term.factors:
                totals[factor.columns[0]] += variance
        return totals


def add_bias_correction_and_limits(predictor: Predictor, base_spec: ModelSpec, sample: InMemorySample) -> Predictor:
    """Add a bias correction if the search chose a log target, and limits at which to clip the predictions.

    Splines and interactions can extrapolate badly at unseen combinations of values. A time series gets wider limits,
    because it may exceed its training range.
    """
    spec = predictor.design.spec
    target_range = predictor.equations.statistics.spans[ColumnKey(TARGET)]
    log_bias_correction = None
    if spec.response != base_spec.response:
        rows = build_design_batch(spec, sample)
        targets = to_float64(rows.parts[TARGET])
        log_bias_correction = compute_log_bias_correction(
            targets, targets - compute_residuals(predictor, rows), rows.weights
        )
    elif not spec.splines and all(len(term) == 1 for term in spec.terms):
        return predictor
    margin = 0.0
    if spec.timeline:
        margin = target_range.width if log_bias_correction is None else math.log(_MAX_GROWTH_FACTOR)
    return replace(
        predictor,
        log_bias_correction=log_bias_correction,
        limits=ValueRange(
            target_range.low - margin - (log_bias_correction or 0),
            target_range.high + margin - (log_bias_correction or 0),
        ),
    )


def build_design_batch(spec: ModelSpec, sample: InMemorySample) -> DesignBatch:
    return sample.map_reduce(spec.build_request(), lambda batch: build_training_rows(spec, batch, extended=False).rows)


def compute_residuals(predictor: Predictor, rows: DesignBatch) -> np.ndarray:
    return np.concatenate([residual_block.residuals for residual_block in predictor.iter_residual_blocks(rows)])


def compute_log_bias_correction(log_targets: np.ndarray, fitted: np.ndarray, weights: np.ndarray | None) -> float:
    actual, predicted = (
        np.average(np.exp(values - log_targets.max()), weights=weights) for values in (log_targets, fitted)
    )
    return math.log(actual / predicted) if np.isfinite(predicted) else 0.0

"""Two-stage least squares and its tests, with the conventions of R's ivreg.

Each test is a Wald test in an auxiliary regression on the axes of `sufficient_statistics/stages.py`. With robust
errors, each takes one more pass, for that regression's sandwich covariance.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from leastwise.covariance import compute_inference
from leastwise.design.blocks import Block
from leastwise.design.model_spec import ModelSpec
from leastwise.design.rows import DesignBatch
from leastwise.estimators.base import EstimatorResult, FitContext, InstrumentTest
from leastwise.estimators.least_squares import Unpenalised, fit_least_squares, format_redundancy_notes
from leastwise.formatting import format_compact_number
from leastwise.formula.terms import format_term
from leastwise.numerics.double_double import Numbers, allocate_zeros, set_entries, to_double_double
from leastwise.numerics.factor import CholeskyFactor
from leastwise.results.inference import FTest, Inference
from leastwise.results.predictor import Predictor
from leastwise.sufficient_statistics.stages import InstrumentedEquations, TwoStageDecomposition

WEAK_INSTRUMENT_F = 10  # Staiger and Stock's rule for the first stage's F


@dataclass(frozen=True)
class TwoStage(Unpenalised):
    """The estimator that replaces least squares when the formula has instruments."""

    def fit(self, context: FitContext) -> EstimatorResult:
        equations = InstrumentedEquations.from_instrumented_statistics(context.equations.statistics)
        stages, factor = equations.stages, equations.factor
        predictor = fit_least_squares(equations)
        slopes = allocate_zeros(len(stages.full_equations.design.keys), extended=True)
        set_entries(slopes, slice(len(factor.kept)), factor.slopes)

        # The scores are the first-stage fitted columns times the structural residuals.
        second_stage = _AuxiliaryRegression(context, stages, stages.second_stage, slopes, factor.rss)
        tests = (*_test_first_stages(context, stages), _test_wu_hausman(context, stages, is_exact=not factor.rss))
        if stages.instruments > len(stages.endogenous):
            sargan_regression = _AuxiliaryRegression(context, stages, stages.first_stage, slopes, factor.rss)
            tests += (_test_sargan(sargan_regression, stages.compute_residual_coordinates(factor.slopes)),)
        notes = [
            f"The instruments are weak for {test.term} (F {format_compact_number(test.strength)}, below "
            f"{WEAK_INSTRUMENT_F}), so its estimate leans towards that of least squares and its interval is too narrow."
            for test in tests
            if test.strength is not None and test.strength < WEAK_INSTRUMENT_F
        ]
        if factor.rss and second_stage.inference.covariance.clusters and any(test.statistic is None for test in tests):
            notes.append("Some tests of the instruments are undefined, as there are too few clusters for them.")
        notes += _format_endogeneity_notes(equations.statistics.spec)
        return EstimatorResult(
            "two-stage least squares",
            predictor,
            Inference(predictor, second_stage.inference.covariance),
            instruments=tests,
            notes=(*format_redundancy_notes(equations), *notes),
        )


def _format_endogeneity_notes(spec: ModelSpec) -> list[str]:
    endogenous = {term[0].columns[0] for term in spec.endogenous if len(term) == len(term[0].columns) == 1}
    others = (term for term in spec.terms if term not in spec.endogenous)
    return [
        f"{format_term(term)} is made from an endogenous column, but is taken to be exogenous. Instrument it too."
        for term in others
        if any(endogenous.intersection(factor.columns) for factor in term)
    ]


@dataclass(frozen=True, eq=False)
class _AuxiliaryPredictor(Predictor):
    """The predictor of an auxiliary regression. Its `estimates` are the coefficients of the shifted columns."""

    auxiliary_factor: CholeskyFactor = field(kw_only=True)
    has_target: bool = field(kw_only=True)

    @property
    def factor(self) -> CholeskyFactor:
        return self.auxiliary_factor

    @cached_property
    def shifted_coefficients(self) -> Numbers:
        return self.estimates

    def shifted_target(self, rows: DesignBatch, block: Block) -> Numbers:
        return super().shifted_target(rows, block) if self.has_target else np.zeros(len(block.columns))


@dataclass(frozen=True, eq=False)
class _AuxiliaryRegression:
    """A regression on `axes`. Its residual is the target (0 unless `has_target`) minus the columns times `slopes`."""

    context: FitContext
    stages: TwoStageDecomposition
    axes: np.ndarray
    slopes: Numbers
    rss: float
    has_target: bool = True

    @cached_property
    def inference(self) -> Inference:
        equations, rank = self.stages.full_equations, len(self.axes)
        kept = np.ones(len(equations.design.keys), bool)
        empty = np.zeros((rank, 0))
        factor = CholeskyFactor(
            kept, empty, np.zeros(rank), self.stages.to_column_coefficients(self.axes), empty, self.slopes, self.rss
        )
        slopes = to_double_double(self.slopes).copy()
        predictor = _AuxiliaryPredictor(
            equations, slopes, kept, use_sparse_codes=False, auxiliary_factor=factor, has_target=self.has_target
        )
        return compute_inference(predictor, self.context.covariance_spec, self.context.dataset)

    def test_last_axes(self, restriction_count: int, coordinates: np.ndarray) -> FTest:
        rank = len(self.axes)
        return self.inference.compute_wald_test(
            np.eye(restriction_count, rank, rank - restriction_count),
            self.axes[rank - restriction_count :] @ coordinates,
        )


def _test_first_stages(context: FitContext, stages: TwoStageDecomposition) -> list[InstrumentTest]:
    tests = []
    fitted = stages.rotation[: len(stages.endogenous)] @ stages.columns[:, stages.endogenous]
    for column, combination in zip(stages.endogenous, np.linalg.inv(fitted.T @ fitted), strict=True):
        residual = np.zeros(len(stages.target))
        residual[stages.residual_axes] = stages.columns[stages.residual_axes, column]
        slopes = -stages.to_column_coefficients(residual[None])[0]
        regression = _AuxiliaryRegression(
            context, stages, stages.first_stage, slopes, float(residual @ residual), False
        )
        f, p = regression.test_last_axes(stages.instruments, stages.columns[:, column])
        strength = f
        if len(stages.endogenous) > 1 or math.isnan(f):  # NaN with too few clusters
            strength = float(np.fmin(f, _compute_conditional_f(stages, combination, regression.inference.df_resid)))
        name, df = stages.full_equations.design.names[column], regression.inference.df
        tests.append(InstrumentTest.from_statistic("first stage", name, f, stages.instruments, df, p, strength))
    return tests


def _compute_conditional_f(stages: TwoStageDecomposition, combination: np.ndarray, df_resid: int) -> float:
    """Return Sanderson and Windmeijer's F: instrument strength for one endogenous column, given the others."""
    coordinates = stages.columns[:, stages.endogenous] @ combination
    explained_ss, residual_ss = (
        float(np.sum(coordinates[axes] ** 2)) for axes in (stages.instrument_axes, stages.residual_axes)
    )
    return (
        explained_ss / (stages.instruments - len(stages.endogenous) + 1) / (residual_ss / df_resid)
        if residual_ss and df_resid
        else math.nan
    )


def _test_wu_hausman(context: FitContext, stages: TwoStageDecomposition, is_exact: bool) -> InstrumentTest:
    """Test whether the first-stage residuals improve a least-squares fit on the original columns."""
    exogenous_count = stages.exogenous_axes.stop
    endogenous_count = len(stages.endogenous)
    identity = np.eye(len(stages.target))
    spanned = np.vstack([stages.rotation[:endogenous_count], identity[stages.residual_axes]])
    projected = spanned @ stages.columns[:, stages.endogenous]
    rotation = np.linalg.qr(projected, mode="complete").Q.T
    axes = np.vstack([identity[:exogenous_count], rotation @ spanned])
    fitted = axes.T @ (axes @ stages.target)
    rss = stages.rss + float(np.sum((stages.rotation[endogenous_count:] @ stages.target) ** 2))
    regression = _AuxiliaryRegression(context, stages, axes, stages.to_column_coefficients(fitted[None])[0], rss)
    restriction_count = len(spanned) - endogenous_count
    f, p = FTest() if is_exact else regression.test_last_axes(restriction_count, stages.target)
    return InstrumentTest.from_statistic("Wu-Hausman", None, f, restriction_count, regression.inference.df, p)


def _test_sargan(regression: _AuxiliaryRegression, residuals: np.ndarray) -> InstrumentTest:
    """Test the overidentifying restrictions. With robust errors this is Hansen's J."""
    from scipy.special import chdtrc

    stages, inference = regression.stages, regression.inference
    restriction_count = stages.instruments - len(stages.endogenous)
    statistic = regression.test_last_axes(restriction_count, residuals).f * restriction_count
    if restriction_count >= min(inference.covariance.clusters, default=math.inf):  # it would be the same for any target
        statistic = math.nan
    df_fraction = 1.0
    if inference.covariance.is_classical and inference.df_resid:
        statistic *= stages.full_equations.rows / inference.df_resid  # n R²
        # Fixed effects can absorb half of the n degrees of freedom, which would double the statistic.
        df_fraction = 1 - stages.full_equations.absorbed / stages.full_equations.rows
    return InstrumentTest.from_statistic(
        "Sargan",
        None,
        statistic,
        restriction_count,
        math.nan,
        float(chdtrc(restriction_count, statistic * df_fraction)),
    )

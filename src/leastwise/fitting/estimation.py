"""Running an estimator on the normal equations, after absorbing any fixed effects, or for each group."""

from dataclasses import replace
from typing import TYPE_CHECKING

from leastwise.design.model_spec import ModelSpec
from leastwise.design.selection import TrainingDataset
from leastwise.errors import DataError, require
from leastwise.estimators.base import Estimator, EstimatorResult, FitContext
from leastwise.estimators.least_squares import LeastSquares
from leastwise.estimators.two_stage import TwoStage
from leastwise.fitting.grouped_fitting import fit_groups
from leastwise.fitting.precision import is_small_problem
from leastwise.results.inference import Inference
from leastwise.sufficient_statistics.gram_matrix import ACCEPTABLE_ERROR
from leastwise.sufficient_statistics.normal_equations import NormalEquations

if TYPE_CHECKING:
    from leastwise.fixed_effects.within import AbsorbedEffects


def resolve_estimator(spec: ModelSpec, estimator: Estimator) -> Estimator:
    if not spec.effects and not spec.instruments:
        return estimator
    require(
        estimator.has_leverage or not isinstance(estimator, LeastSquares) or not spec.instruments,
        "Bounds do not go with instruments.",
    )
    require(
        isinstance(estimator, LeastSquares | TwoStage),
        "Effects and instruments, behind a |, go with least squares only. Leave out the solver, or write an effect as "
        "a term such as C(firm).",
    )
    return TwoStage() if spec.instruments else estimator


def run_estimator(estimator: Estimator, context: FitContext) -> EstimatorResult:
    if context.dataset is not None and context.dataset.spec.groups:
        pooled = estimator.fit(FitContext(context.equations))
        groups = fit_groups(context.equations, context.dataset, context.covariance_spec)
        predictor = replace(pooled.predictor, groups=groups)
        return replace(pooled, predictor=predictor, inference=Inference(predictor))
    if context.dataset is None or not context.dataset.spec.effects:
        return estimator.fit(context)
    absorbed = _absorb_fixed_effects(estimator, context.equations, context.dataset)
    solution = estimator.fit(replace(context, equations=absorbed.equations, dataset=absorbed.dataset))
    predictor = replace(solution.predictor, effects=absorbed.compute_fixed_effects(solution.predictor))
    inference = solution.inference and replace(solution.inference, predictor=predictor)
    return replace(solution, predictor=predictor, inference=inference)


def demean_training_dataset(estimator: Estimator, equations: NormalEquations, rows: TrainingDataset) -> TrainingDataset:
    """Return `rows` with the fixed effects removed. A model does not store that transform, so it is recomputed."""
    if not rows.spec.effects:
        return rows
    overall_equations = NormalEquations.from_statistics(replace(equations.statistics, within=None))
    absorbed = _absorb_fixed_effects(estimator, overall_equations, rows)
    if not all(weights.all() for weights in absorbed.graph.weights):
        raise DataError("The data lacks levels of the effects that were fitted. Pass the training data.")
    return absorbed.dataset


def _absorb_fixed_effects(estimator: Estimator, equations: NormalEquations, rows: TrainingDataset) -> AbsorbedEffects:
    from leastwise.fixed_effects.within import absorb_effects  # which loads SciPy's sparse solvers

    small = is_small_problem(rows.spec, equations.rows, len(equations.design.keys))
    return absorb_effects(
        equations, rows, lambda within: estimator.estimate_rounding_error(within) <= ACCEPTABLE_ERROR, small
    )

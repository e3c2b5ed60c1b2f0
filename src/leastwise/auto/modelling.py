"""The automatic model selection pipeline.

One pass draws a sample, on which the whole search is validated: each fold is scored by a model whose formula, knots and
penalties were chosen without it. A final search on the entire sample gives the formula that is fitted to every row.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from leastwise.auto.candidate_fit import CandidateFit, add_bias_correction_and_limits
from leastwise.auto.formula_search import search_formulas
from leastwise.auto.in_memory_sample import InMemorySample
from leastwise.design.folds import RandomFolds, TimeFolds, build_cluster_lookup
from leastwise.design.model_spec import ModelSpec
from leastwise.design.time.series_reader import wrap_series_reader
from leastwise.errors import TooFewRows
from leastwise.estimators.shrinkage import Shrinkage, ShrinkageFit
from leastwise.fitting.fit import FitResult, Remark
from leastwise.fitting.scoring import compute_error_sums
from leastwise.fitting.training import TrainingSettings, train_model
from leastwise.fitting.validation import ValidationResult, Validator
from leastwise.formatting import format_count, format_list
from leastwise.formula.derived import build_derived_column
from leastwise.formula.terms import Term
from leastwise.formula.tree import ColumnOrigin
from leastwise.results.predictor import Predictor
from leastwise.sources.reader import Reader
from leastwise.sources.threads import get_cpu_count, map_in_threads

MIN_ROWS = 20
_HOLDOUT_FRACTION = 0.2
_MAX_FIVE_FOLD_ELEMENTS = 60_000
_MAX_CV_ROWS = 25_000  # above this, a single holdout set is large enough
_CAUTION_GRID = (1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0)


def build_date_part_terms(spec: ModelSpec) -> list[Term]:
    """Return month, weekday and hour terms for each date predictor. The date's own term covers the trend and year."""
    dates = [name for name in spec.predictors if spec.column_types[name] == "date"]
    return [
        (build_derived_column(ColumnOrigin(name, part=part)),)
        for name in dates
        for part in ("month", "weekday", "hour")
    ]


def fit_auto_model(base_spec: ModelSpec, reader: Reader, settings: TrainingSettings) -> FitResult:
    """Select, validate and fit a model. `base_spec` has a term for each candidate column."""
    series = wrap_series_reader(reader, base_spec)
    sample = InMemorySample.from_dataset(base_spec, series)
    if sample.batch.row_count < MIN_ROWS:
        raise TooFewRows(
            f"Choosing a model takes at least {MIN_ROWS} rows, and there are {sample.batch.row_count}. Leave out auto."
        )
    selector = _ModelSelector(base_spec, settings.seed)
    validation = selector.build_validator(sample, settings.cv, settings.holdout)
    folds = validation.split.assign(sample.to_design_batch(base_spec))
    test_folds = _find_test_folds(validation, folds)
    if not test_folds:
        raise TooFewRows(f"There are too few rows or clusters for a {validation.format_title(validation.split.folds)}.")
    samples = [sample, *(sample.filter_rows(validation.is_training_fold(folds, fold)) for fold in test_folds)]
    final, *fold_selections = map_in_threads(selector.select_model, samples, get_cpu_count())

    # Only the full table has the lagged values that the naive baselines need.
    validation_dataset = series if sample.is_complete and base_spec.timeline else sample
    predictors = {fold: selection.predictor for fold, selection in zip(test_folds, fold_selections, strict=True)}
    held_out = validation.evaluate_folds(base_spec, validation_dataset, predictors, len(np.unique(folds)))

    spec = _drop_unused_transform_state(final.predictor.design.spec)
    # A cluster has more rows in the table than in the sample, but no more independent information.
    sampled_row_count = sample.to_design_batch(base_spec).total
    inflation_factor = sample.usable_row_count / sampled_row_count if base_spec.clusters or base_spec.timeline else 1.0
    estimator = Shrinkage(1 + (final.caution - 1) * inflation_factor)
    fit = train_model(spec, wrap_series_reader(reader, spec), TrainingSettings(estimator))
    fit = replace(
        fit, solution=replace(fit.solution, predictor=add_bias_correction_and_limits(fit.predictor, base_spec, sample))
    )
    metrics = held_out.metrics if sample.is_complete else replace(held_out.metrics, dominant=None)
    remarks = (
        Remark("choice", text)
        for text in _generate_selection_notes(
            base_spec, fit, estimator, sample.batch.row_count if sampled_row_count < sample.usable_row_count else None
        )
    )
    return replace(
        fit,
        validation=metrics,
        calibration=_rescale_held_out_predictions(held_out, predictors, fit.predictor).calibration,
        remarks=(*remarks, *fit.remarks),
    )


@dataclass(frozen=True, eq=False)
class _SelectedModel:
    predictor: Predictor
    caution: float


@dataclass(frozen=True, eq=False)
class _ModelSelector:
    base_spec: ModelSpec
    seed: int

    def build_validator(self, sample: InMemorySample, fold_count: int | None, holdout: float | None) -> Validator:
        if not fold_count and not holdout:  # each fold costs a search
            if sample.batch.row_count > _MAX_CV_ROWS:
                holdout = _HOLDOUT_FRACTION
            else:
                fold_count = 5 if sample.batch.row_count * len(self.base_spec.terms) <= _MAX_FIVE_FOLD_ELEMENTS else 3
        if timeline := self.base_spec.timeline:
            times = np.unique(timeline.compute_times(sample.batch))
            return Validator(TimeFolds.split_forward(timeline, times, int(fold_count or 1), holdout), Shrinkage())
        return Validator(
            RandomFolds(self.seed, int(fold_count or 2), holdout, build_cluster_lookup(self.base_spec, sample)),
            Shrinkage(),
        )

    def select_model(self, sample: InMemorySample) -> _SelectedModel:
        base_spec = self.base_spec
        caution = (
            self._tune_caution(sample) if base_spec.clusters or base_spec.timeline or base_spec.frequencies else 1.0
        )
        candidate_fit = self._run_search(sample, caution)
        return _SelectedModel(self._finalise_predictor(candidate_fit), caution)

    def _run_search(self, sample: InMemorySample, caution: float) -> CandidateFit:
        return search_formulas(self.base_spec, sample, caution, allow_log=self.base_spec.response.op == "column")

    def _finalise_predictor(self, candidate_fit: CandidateFit) -> Predictor:
        return add_bias_correction_and_limits(candidate_fit.predictor, self.base_spec, candidate_fit.sample)

    def _tune_caution(self, sample: InMemorySample) -> float:
        """Choose `caution` on a holdout set: clustered, autocorrelated or repeated rows are not independent."""
        try:
            split = self.build_validator(sample, None, 1 / 3).split
        except TooFewRows:
            return 1.0
        is_test = split.assign(sample.to_design_batch(self.base_spec)) == 0
        if is_test.all() or not is_test.any():
            return 1.0
        candidate_fit = self._run_search(sample.filter_rows(~is_test), 1.0)
        test_rows = sample.filter_rows(is_test).to_design_batch(self.base_spec)

        def compute_test_error(caution: float) -> float:
            refitted = replace(
                candidate_fit, shrinkage_fit=ShrinkageFit.fit_equations(candidate_fit.shrinkage_fit.equations, caution)
            )
            return compute_error_sums(self._finalise_predictor(refitted), test_rows).squared_error_sum

        return min(_CAUTION_GRID, key=compute_test_error)


def _find_test_folds(validation: Validator, folds: np.ndarray) -> list[int]:
    """Return the folds that can be scored."""
    present_folds = np.unique(folds).tolist()
    test_folds = present_folds[:1] if validation.split.holdout else present_folds
    return [fold for fold in test_folds if validation.is_training_fold(folds, fold).any()]


def _drop_unused_transform_state(spec: ModelSpec) -> ModelSpec:
    """Remove the transform state of the terms that the search dropped."""
    used = {node.text for expr in spec.expressions for node in expr.walk()}
    transform_state = {text: values for text, values in spec.transform_state.items() if text in used}
    return replace(
        spec,
        transform_state=transform_state,
        pools={text: levels for text, levels in spec.pools.items() if text in used},
    )


def _rescale_held_out_predictions(
    held_out: ValidationResult, predictors: dict[int, Predictor], final: Predictor
) -> ValidationResult:
    """Convert each fold's held-out predictions to the target scale of `final`: log or untransformed."""
    rescaled = {}
    for fold, predictions in held_out.predictions.items():
        fold_correction = predictors[fold].log_bias_correction
        with np.errstate(all="ignore"):
            if fold_correction is None and final.log_bias_correction is not None:
                predictions = predictions._replace(
                    fitted=np.log(predictions.fitted) - final.log_bias_correction, actual=np.log(predictions.actual)
                )
            elif fold_correction is not None and final.log_bias_correction is None:
                predictions = predictions._replace(
                    fitted=np.exp(predictions.fitted + fold_correction), actual=np.exp(predictions.actual)
                )
        rescaled[fold] = predictions
    return held_out._replace(predictions=rescaled)


def _generate_selection_notes(
    base_spec: ModelSpec, fit: FitResult, estimator: Shrinkage, sampled_row_count: int | None
) -> Iterator[str]:
    spec = fit.design.spec
    main_effects = [term[0] for term in spec.terms if len(term) == 1 and term[0].op != "missing"]
    names_by_form = {
        "curves for": [factor.columns[0] for factor in main_effects if factor.op == "spline"],
        "the log of": [factor.columns[0] for factor in main_effects if factor.op in ("log", "log1p")],
        "straight lines for": [
            factor.columns[0]
            for factor in main_effects
            if factor.op in ("column", "clip", "center") and not spec.is_category(factor)
        ],
        "the levels of": [factor.columns[0] for factor in main_effects if spec.is_category(factor)],
        "interactions of": [
            " with ".join(factor.columns[0] for factor in term) for term in spec.terms if len(term) > 1
        ],
    }
    descriptions = [f"{form} {format_list(names)}" for form, names in names_by_form.items() if names]
    if spec.response != base_spec.response:
        descriptions.insert(0, f"to fit {spec.response.label}")
    yield (
        f"Chose {'; '.join(descriptions)}."
        if descriptions
        else f"No column helps to predict {base_spec.response.label}."
    )
    if unused := [name for name in base_spec.predictors if name not in (*spec.predictors, *base_spec.derived)]:
        yield f"Dropped {format_list(unused, most=12)}, for no sign of helping beside the other columns."
    caution = "" if estimator.caution == 1 else f"{estimator.caution:.3g}"
    yield "The held-out scores are of the whole search, which was repeated without the rows scored."
    yield (
        f"To edit the formula, fit it with --solver shrinkage {caution and f'--caution {caution} '}--missing "
        f'{spec.missing} (in Python, solver=lw.Shrinkage({caution}), missing="{spec.missing}").'
    )
    if sampled_row_count:
        yield f"The search and its validation used a sample of {format_count(sampled_row_count, 'row')}."

"""Formula selection on an in-memory sample.

Start with a spline for every numeric column, and the target either untransformed or logged. For a few rounds, add the
interactions found by screening the residuals, and keep those that the fit supports. Linearise the splines and drop the
terms that lack evidence. Finally, compare the result with a purely linear model.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from leastwise.auto import pairs
from leastwise.auto.candidate_fit import (
    CandidateFit,
    build_design_batch,
    compute_log_bias_correction,
    compute_residuals,
)
from leastwise.auto.candidate_formula import CandidateFormula
from leastwise.auto.features import MAX_SPLINE_DF, Feature, generate_features, is_skewed
from leastwise.auto.in_memory_sample import InMemorySample
from leastwise.auto.pairs import FeatureInteraction
from leastwise.design.model_spec import ModelSpec
from leastwise.design.rows import DesignBatch
from leastwise.design.selection import TrainingDataset
from leastwise.fitting.calibrating import compute_loo_predictions
from leastwise.formula.evaluate import Evaluator, TransformState
from leastwise.formula.terms import format_formula
from leastwise.formula.tree import Expr
from leastwise.numerics.double_double import to_float64
from leastwise.sufficient_statistics.stateful_transforms import fit_stateful_transforms

# Evidence is the log Bayes factor for including a term.
_MIN_NONLINEAR_EVIDENCE = 3.0  # beyond the multiple-comparison correction; below it, the model is linear
_MIN_LINEAR_EVIDENCE, _MIN_SPLINE_EVIDENCE, _MIN_PAIR_EVIDENCE, _MIN_SCREENING_EVIDENCE = 0.2, 1.0, 3.0, 2.0
_MIN_ERROR_REDUCTION = 5e-4  # of the squared error: a spline or pair that removes less is always dropped
_MAX_ROUNDS, _MAX_PAIRS_PER_ROUND = 5, 15
_MAX_PAIR_COLUMNS, _MAX_MAIN_COLUMNS = 550, 1_200
_MIN_Z_SCORE = 2.5  # standard errors
_SCREENING_ROWS = 20_000
_MIN_LOG_GAIN, _MIN_ROUND_GAIN = 0.01, 0.03  # of the squared error: for the log of the target, and for one more round


def search_formulas(base_spec: ModelSpec, sample: InMemorySample, caution: float, allow_log: bool) -> CandidateFit:
    """Return the best fit found. `base_spec` has a term for each candidate column."""
    return _FormulaSearch(base_spec, sample, caution).find_best_fit(allow_log)


@dataclass
class _FormulaSearch:
    base_spec: ModelSpec
    sample: InMemorySample
    caution: float
    tried_pairs: set[FeatureInteraction] = field(default_factory=set)
    transform_state: TransformState = field(default_factory=dict)
    pools: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def find_best_fit(self, allow_log: bool) -> CandidateFit:
        features, target = self._build_features(), self.base_spec.response
        missing_names = [name for name, feature in features.items() if feature.has_missing]
        log_features = {
            name: replace(feature, input_expr=feature.log_expr or feature.input_expr)
            for name, feature in features.items()
        }
        candidate = CandidateFormula(
            target, log_features, {name: feature.spline_df for name, feature in features.items()}, missing_names
        )
        initial_fit = self._fit_candidate(candidate)
        if allow_log and self._is_log_applicable(initial_fit):
            log_candidate = replace(candidate, response=Expr("log", target))
            if self._is_log_better(log_fit := self._fit_candidate(log_candidate), initial_fit):
                candidate, initial_fit = log_candidate, log_fit

        rows = build_design_batch(initial_fit.spec, self.sample.subsample_rows(_SCREENING_ROWS))
        residuals = compute_residuals(initial_fit.predictor, rows)
        refined_features = {
            name: _choose_feature_transform(feature, initial_fit, candidate, rows, residuals)
            for name, feature in features.items()
        }
        candidate, candidate_fit = self._add_interactions(replace(candidate, features=refined_features), initial_fit)
        # A term masked by the initial fit's residual variance may now be detectable.
        if candidate_fit is initial_fit or candidate_fit.gcv_error < initial_fit.gcv_error / 2:
            candidate_fit = self._fit_candidate(candidate)
        nonlinear_fit = self._fit_candidate(self._prune_terms(candidate, candidate_fit))

        linear_features = {name: replace(feature, input_expr=feature.linear_expr) for name, feature in features.items()}
        linear_candidate = CandidateFormula(target, linear_features, dict.fromkeys(linear_features, 1), missing_names)
        linear_fit = self._fit_candidate(linear_candidate)
        is_better = self._is_nonlinear_better if candidate.response == target else self._is_log_better
        return (
            nonlinear_fit
            if is_better(nonlinear_fit, linear_fit)
            else self._fit_candidate(self._prune_terms(linear_candidate, linear_fit))
        )

    def _add_interactions(
        self, candidate: CandidateFormula, candidate_fit: CandidateFit
    ) -> tuple[CandidateFormula, CandidateFit]:
        for _ in range(_MAX_ROUNDS):
            expanded, previous_error = self._add_screened_pairs(candidate, candidate_fit), candidate_fit.gcv_error
            if expanded.pairs == candidate.pairs:
                break
            candidate_fit = self._fit_candidate(expanded, warm_start=candidate_fit)
            supported_pairs = [
                pair
                for pair in expanded.pairs
                if candidate_fit.get_evidence(expanded.build_interaction(pair))
                > self._compute_evidence_threshold(_MIN_PAIR_EVIDENCE)
            ]
            candidate = replace(expanded, pairs=supported_pairs)
            if candidate_fit.gcv_error > (1 - _MIN_ROUND_GAIN) * previous_error:
                break
        return candidate, candidate_fit

    def _fit_candidate(self, candidate: CandidateFormula, warm_start: CandidateFit | None = None) -> CandidateFit:
        formula = format_formula(candidate.response, candidate.terms, intercept=True)
        spec = self._fit_transforms(
            replace(self.base_spec, formula=formula, response=candidate.response, terms=candidate.terms)
        )
        return CandidateFit.fit_spec(spec, self.sample, self.caution, warm_start.shrinkage_fit if warm_start else None)

    def _fit_transforms(self, spec: ModelSpec) -> ModelSpec:
        """Fit the stateful transforms of `spec`, such as spline knots, caching their state across candidates."""
        spec = fit_stateful_transforms(
            replace(spec, transform_state=self.transform_state, pools=self.pools), self.sample
        )
        self.transform_state, self.pools = spec.transform_state, spec.pools
        return spec

    def _build_features(self) -> dict[str, Feature]:
        """Return the features by name, with the spline df reduced to fit within `_MAX_MAIN_COLUMNS`."""
        features = list(generate_features(self.base_spec, self.sample.to_design_batch(self.base_spec)))
        column_budget = _MAX_MAIN_COLUMNS - sum(feature.level_count + feature.has_missing for feature in features)
        max_df = max(column_budget // max(sum(not feature.level_count for feature in features), 1), 1)
        max_df = max(df for df in (*pairs.INTERACTION_SPLINE_DFS, MAX_SPLINE_DF) if df <= max_df)
        return {feature.name: replace(feature, spline_df=min(feature.spline_df, max_df)) for feature in features}

    def _is_log_applicable(self, candidate_fit: CandidateFit) -> bool:
        target_range = candidate_fit.shrinkage_fit.equations.statistics.ranges[self.base_spec.response.value]
        return 0 < 2 * target_range.low <= target_range.high

    def _is_log_better(self, log_fit: CandidateFit, untransformed_fit: CandidateFit) -> bool:
        """Compare the two fits by their leave-one-out errors in the target's original units."""
        sample_fraction = _SCREENING_ROWS / self.sample.batch.row_count
        log_held_out, held_out = (
            compute_loo_predictions(
                candidate_fit.shrinkage_fit.build_result(),
                TrainingDataset(self.sample, candidate_fit.spec),
                sample_fraction,
            )
            for candidate_fit in (log_fit, untransformed_fit)
        )
        weights = held_out.precision_weights * held_out.frequency_weights
        errors = held_out.actual - held_out.fitted
        with np.errstate(over="ignore", invalid="ignore"):
            predictions = np.exp(
                log_held_out.fitted + compute_log_bias_correction(log_held_out.actual, log_held_out.fitted, weights)
            )
            gains = weights * (errors**2 - (held_out.actual - predictions) ** 2)
            # With a long tail, a few rows dominate any test, and the log is the more probable transform.
            has_long_tail = is_skewed(held_out.actual) and is_skewed(errors, 0.5)
            threshold = 0.0 if has_long_tail else _MIN_Z_SCORE * gains.std() * math.sqrt(len(gains))
        return bool(gains.sum() > max(_MIN_LOG_GAIN * weights @ errors**2, threshold))

    def _screen_pairs(self, candidate: CandidateFormula, candidate_fit: CandidateFit) -> list[pairs.ScoredInteraction]:
        importances = candidate_fit.compute_column_importances()
        ranked = [candidate.features[name] for name in sorted(importances, key=lambda name: -importances[name])][
            : pairs.MAX_FEATURES
        ]
        factors = [
            (feature.build_factor(spline_df),)
            for rank, feature in enumerate(ranked)
            for spline_df in pairs.get_candidate_dfs(feature, rank < pairs.LEADING_FEATURE_COUNT)
        ]
        spec = self._fit_transforms(replace(self.base_spec, terms=tuple(factors)))
        subsample = self.sample.subsample_rows(_SCREENING_ROWS)
        rows = build_design_batch(candidate_fit.spec, subsample)
        return pairs.screen_interactions(ranked, spec, rows, compute_residuals(candidate_fit.predictor, rows))

    def _add_screened_pairs(self, candidate: CandidateFormula, candidate_fit: CandidateFit) -> CandidateFormula:
        chosen = {pair.names: pair for pair in candidate.pairs}
        max_columns = min(_MAX_PAIR_COLUMNS, self.sample.batch.row_count // 2)
        added_count = 0
        for scored_pair in self._screen_pairs(candidate, candidate_fit):
            if scored_pair.evidence < _MIN_SCREENING_EVIDENCE or added_count == _MAX_PAIRS_PER_ROUND:
                continue
            names, spline_dfs = scored_pair.pair
            if names in chosen:  # the residuals still show this interaction, so raise its spline df
                first, second = map(max, spline_dfs, chosen[names].spline_dfs, strict=True)
                spline_dfs = (first, second)
            pair = FeatureInteraction(names, spline_dfs)
            expanded = replace(candidate, pairs=[*(chosen | {names: pair}).values()])
            if pair not in self.tried_pairs and expanded.interaction_column_count <= max_columns:
                self.tried_pairs.add(pair)
                candidate, chosen[names], added_count = expanded, pair, added_count + 1
        return candidate

    def _compute_evidence_threshold(self, evidence: float) -> float:
        return max(evidence, _MIN_ERROR_REDUCTION * self.sample.batch.row_count / 2 / self.caution)

    def _is_nonlinear_better(self, nonlinear_fit: CandidateFit, linear_fit: CandidateFit) -> bool:
        """Whether the likelihood gain exceeds a threshold corrected for the number of splines and pairs tried."""
        comparison_count = max(min(len(linear_fit.spec.terms), pairs.MAX_FEATURES), 1) ** 2
        nonlinear_term_count = sum(len(term) > 1 or term[0].op == "spline" for term in nonlinear_fit.spec.terms)
        gain = (nonlinear_fit.shrinkage_fit.likelihood - linear_fit.shrinkage_fit.likelihood) / self.caution
        return gain > _MIN_NONLINEAR_EVIDENCE + math.log(comparison_count) + _MIN_SPLINE_EVIDENCE * nonlinear_term_count

    def _prune_terms(self, candidate: CandidateFormula, candidate_fit: CandidateFit) -> CandidateFormula:
        # With many columns and few rows, more terms appear significant by chance.
        spline_dfs = {}
        min_linear_evidence = _MIN_LINEAR_EVIDENCE + 2 * len(candidate.features) / self.sample.batch.row_count
        for name, spline_df in candidate.spline_dfs.items():
            if candidate_fit.get_evidence(
                candidate.build_main_effect(name), is_nonlinear=True
            ) > self._compute_evidence_threshold(_MIN_SPLINE_EVIDENCE):
                spline_dfs[name] = spline_df
            elif (
                max(
                    candidate_fit.get_evidence(candidate.build_main_effect(name), is_nonlinear)
                    for is_nonlinear in (False, True)
                )
                > min_linear_evidence
            ):
                spline_dfs[name] = 1
        missing_names = [
            name
            for name in candidate.missing_names
            if candidate_fit.get_evidence(candidate.build_missing_indicator(name)) > min_linear_evidence
        ]
        return replace(candidate, spline_dfs=spline_dfs, missing_names=missing_names)


def _choose_feature_transform(
    feature: Feature, candidate_fit: CandidateFit, candidate: CandidateFormula, rows: DesignBatch, residuals: np.ndarray
) -> Feature:
    """Return `feature` with the `input_expr` that best matches its initial spline: logged, clipped or untransformed."""
    clipped = feature.log_expr.args[0] if feature.log_expr else feature.input_expr
    if clipped.op != "clip":
        return feature
    (term,) = (
        term
        for term in candidate_fit.predictor.design.terms
        if term.factors == candidate.build_main_effect(feature.name)
    )
    curve = to_float64(candidate_fit.predictor.estimates)[term.columns] @ [
        to_float64(rows.parts[part]) for part in term.shape.parts
    ]
    evaluator = Evaluator(rows.inputs, candidate_fit.spec.transform_state)
    raw_values, clipped_values = (to_float64(evaluator.evaluate(expr)) for expr in (feature.linear_expr, clipped))
    slope = np.cov(curve, clipped_values, bias=True)[0, 1] / (clipped_values.var() or 1.0)
    if feature.log_expr:
        log_values = to_float64(evaluator.evaluate(feature.log_expr))
        if abs(np.cov(curve, log_values, bias=True)[0, 1]) >= abs(slope) * clipped_values.std() * log_values.std():
            return replace(feature, input_expr=feature.log_expr)
    clipped_indices = np.flatnonzero(raw_values != clipped_values)
    unclipped_errors = residuals[clipped_indices] - slope * (raw_values - clipped_values)[clipped_indices]
    is_unclipped_better = (
        unclipped_errors @ unclipped_errors < residuals[clipped_indices] @ residuals[clipped_indices] / 2
    )
    return replace(feature, input_expr=feature.linear_expr) if is_unclipped_better else feature

"""Term selection by an information criterion, followed by least squares."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from leastwise.covariance import compute_inference
from leastwise.errors import require, require_choice
from leastwise.estimators.base import EstimatorResult, FitContext, PathPlot, PathTable, declare_setting
from leastwise.estimators.least_squares import Unpenalised, fit_least_squares, format_redundancy_notes
from leastwise.estimators.subset_search import OTHER_METHODS_HINT, Candidates, SubsetSearch
from leastwise.formatting import format_list
from leastwise.sufficient_statistics.normal_equations import NormalEquations

MAX_BEST_TERMS = 30


@dataclass(frozen=True)
class Subset(Unpenalised):
    """Fit the terms that `method` ("best", "forward" or "backward") finds best by `criterion` ("bic" or "aic").

    A category enters with all its levels, and an interaction only after its lower-order terms.
    """

    method: str = declare_setting("best", "Of subset: best (default), forward or backward.")
    criterion: Literal["bic", "aic"] = declare_setting("bic", "Of subset (bic).")

    def __post_init__(self) -> None:
        require_choice("method", self.method, ("best", "forward", "backward"))
        require_choice("criterion", self.criterion, ("bic", "aic"))

    def fit(self, context: FitContext) -> EstimatorResult:
        equations, terms = context.equations, context.equations.design.terms
        search = SubsetSearch(equations, _compute_parameter_penalties(equations)[self.criterion])
        candidates = self._find_candidates(equations, search)
        scores = _compute_criteria(equations, candidates)
        size = list(candidates)[int(np.argmin(scores[self.criterion]))]

        chosen = NormalEquations.from_statistics(equations.statistics, only=candidates[size].terms)
        predictor = fit_least_squares(chosen)
        redundant_terms = [term for i, term in enumerate(terms) if i not in search.columns]
        return EstimatorResult(
            f"least squares after {'best-subset' if self.method == 'best' else self.method} selection",
            predictor,
            compute_inference(predictor, context.covariance_spec, context.dataset),
            chose_terms=True,
            redundant=tuple(equations.design.names[i] for term in redundant_terms for i in term.columns),
            path=_build_path_table(equations, candidates, scores, size),
            notes=(*self._format_notes(equations, search, candidates[size].terms), *format_redundancy_notes(equations)),
        )

    def build_path_plot(self, result: EstimatorResult) -> PathPlot:
        path = result.path
        sizes = np.array(path["size"])
        scores = np.array(path[self.criterion], float)
        chosen = sizes[path["chosen"].index(True)]
        return PathPlot("Selection path", "columns in the model", self.criterion.upper(), sizes, scores, chosen, False)

    def _find_candidates(self, equations: NormalEquations, search: SubsetSearch) -> Candidates:
        """Return the best model that `search` finds of each size, in ascending order of size."""
        require(
            self.method != "best" or len(search.columns) <= MAX_BEST_TERMS,
            f"The best subset is searched among at most {MAX_BEST_TERMS} terms, and there are {len(search.columns)}. "
            + OTHER_METHODS_HINT,
        )
        best_by_size = {
            "best": search.search_best,
            "forward": search.search_forward,
            "backward": search.search_backward,
        }[self.method]()
        # With no residual degrees of freedom any model is exact; and a model needs one column.
        sizes = [size for size in sorted(best_by_size) if 0 < size + int(equations.intercept) < equations.rows] or [
            max(best_by_size)
        ]
        exact = {
            size: best_by_size[size]._replace(rss=0.0)
            for size in sizes
            if best_by_size[size].rss <= search.rss_tolerance
        }
        return {size: exact.get(size, best_by_size[size]) for size in sizes}

    def _format_notes(self, equations: NormalEquations, search: SubsetSearch, chosen: frozenset[int]) -> list[str]:
        terms = equations.design.terms
        outcome = f"{self.criterion.upper()} kept {len(chosen)} of {len(terms)} terms"
        if dropped := [terms[i].label for i in search.columns if i not in chosen]:
            outcome += f"; it dropped {format_list(dropped, most=12)}"
        notes = [
            f"{outcome}.",
            "The terms were chosen on these same rows, so the p-values and intervals are optimistic.",
        ]
        if search.is_path_approximate:
            notes.append("The model chosen is the best; the path's other sizes are only the best that were met.")
        return notes


def _compute_parameter_penalties(equations: NormalEquations) -> dict[str, float]:
    return {"aic": 2.0, "bic": math.log(equations.rows)}


def _compute_criteria(equations: NormalEquations, candidates: Candidates) -> dict[str, np.ndarray]:
    """Return each criterion for each candidate. That of an exact fit is minus infinity."""
    deviances = np.array(
        [-2 * equations.compute_log_likelihood(rss) if rss else -math.inf for rss, _ in candidates.values()]
    )
    parameters = np.array(list(candidates)) + int(equations.intercept) + 1  # + 1 for sigma
    return {name: deviances + cost * parameters for name, cost in _compute_parameter_penalties(equations).items()}


def _build_path_table(
    equations: NormalEquations, candidates: Candidates, scores: dict[str, np.ndarray], chosen_size: int
) -> PathTable:
    terms = equations.design.terms
    path: PathTable = {
        "size": list(candidates),
        "terms": [[terms[i].label for i in sorted(candidate.terms)] for candidate in candidates.values()],
        "rss": [candidate.rss for candidate in candidates.values()],
    }
    for name, values in scores.items():
        path[name] = [value if math.isfinite(value) else None for value in values.tolist()]
    path["chosen"] = [size == chosen_size for size in candidates]
    return path

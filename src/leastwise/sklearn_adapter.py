"""The scikit-learn estimator."""

import copy
import warnings
from dataclasses import fields, replace
from typing import Any, Self

import numpy as np
from array_api_compat import is_array_api_obj
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from leastwise.api.model import Model
from leastwise.design.keys import ONE, ColumnKey
from leastwise.design.model_spec import ModelSpec
from leastwise.errors import LeastwiseError, require
from leastwise.estimators.base import Estimator
from leastwise.estimators.least_squares import LeastSquares, MinimumNorm
from leastwise.estimators.losses import MEstimator
from leastwise.fitting.training import TrainingSettings, train_model
from leastwise.fitting.updating import update_fit
from leastwise.formatting import suggest_names
from leastwise.formula.terms import format_formula
from leastwise.formula.tree import make_column
from leastwise.numerics.devices import copy_to_device, get_array_namespace, is_on_host
from leastwise.numerics.double_double import Array, to_float64
from leastwise.sources.arrays import ArrayDataset
from leastwise.sources.batch import Arrays
from leastwise.sources.names import deduplicate_names
from leastwise.sources.options import ColumnType

_SOLVER_PREFIX = "solver__"  # scikit-learn's prefix for the parameters of a parameter


class LinearRegression(RegressorMixin, BaseEstimator):
    """Linear regression on a matrix, in place of scikit-learn's own.

    X has shape (rows, features) and y has shape (rows,). CuPy and PyTorch arrays are summarised on their device.
    `solver` is any leastwise solver. After fitting, `coef_` (0 for a column that was left out) and `intercept_`
    are NumPy values, and `model_` is the full `Model`, with its inference.
    """

    def __init__(self, *, fit_intercept: bool = True, solver: Estimator | None = None) -> None:
        self.fit_intercept = fit_intercept
        self.solver = solver

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        params: dict[str, Any] = super().get_params(deep)
        if deep and isinstance(self.solver, Estimator):
            params |= {_SOLVER_PREFIX + field.name: getattr(self.solver, field.name) for field in fields(self.solver)}
        return params

    def set_params(self, **params: Any) -> Self:
        """A solver is immutable, so `solver__alpha` and the like replace it with a changed copy.

        As scikit-learn requires, only the names are validated here. The values are validated by `fit`.
        """
        settings = {
            name.removeprefix(_SOLVER_PREFIX): params.pop(name)
            for name in list(params)
            if name.startswith(_SOLVER_PREFIX)
        }
        super().set_params(**params)
        if settings:
            solver = LeastSquares() if self.solver is None else copy.copy(self.solver)
            known_names = [field.name for field in fields(solver)] if isinstance(solver, Estimator) else []
            for name in sorted(settings.keys() - set(known_names)):
                hint = suggest_names(name, known_names, "settings") if known_names else "Choose a solver that has."
                raise LeastwiseError(f"{type(solver).__name__} has no setting {name!r}. {hint}")
            vars(solver).update(settings)  # `replace` would run the validation in `__post_init__`
            self.solver = solver
        return self

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit from scratch. If that fails, the estimator is left as it was."""
        solver = self._validate_parameters()
        fitted = copy.copy(self)  # validating X sets `n_features_in_` and `feature_names_in_`
        dataset = fitted._build_dataset(X, y, sample_weight, reset=True)
        *features, target, weight = dataset.header.names
        terms = tuple((make_column(name),) for name in features)
        formula = format_formula(make_column(target), terms, self.fit_intercept)
        column_types: dict[str, ColumnType] = dict.fromkeys(dataset.header.names, "number")
        weights = None if sample_weight is None else weight
        spec = ModelSpec(formula, make_column(target), terms, bool(self.fit_intercept), column_types, {}, weights)
        model = Model(train_model(spec, dataset, TrainingSettings(solver)))
        self.__dict__ = dict(vars(fitted))
        self._fitted_parameters = (self.fit_intercept, solver)
        return self._set_fitted_attributes(model)

    @available_if(lambda self: not isinstance(self.solver, MEstimator))
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add rows. The result is that of one fit on all the rows so far, unless alpha is cross-validated."""
        if not hasattr(self, "model_"):
            return self.fit(X, y, sample_weight)
        require(
            (self.fit_intercept, self._validate_parameters()) == self._fitted_parameters,
            "fit_intercept or solver changed since the first call, and partial_fit cannot apply the change. Call fit.",
        )
        dataset = self._build_dataset(X, y, sample_weight, reset=False)
        fit = self.model_._fit
        if fit.estimator.requires_tuning:
            warnings.warn("partial_fit keeps the alpha that the first rows chose.", stacklevel=2)
        if sample_weight is not None:  # rows that came without weights have weight 1
            summary = fit.equations.statistics
            summary = replace(summary, spec=replace(summary.spec, weights=dataset.header.names[-1]))
            predictor = replace(fit.predictor, equations=replace(fit.equations, statistics=summary))
            fit = replace(fit, solution=replace(fit.solution, predictor=predictor))
        return self._set_fitted_attributes(Model(update_fit(fit, dataset, None)))

    def predict(self, X: Any) -> Array:
        check_is_fitted(self)
        _check_row_alignment(X)
        X = validate_data(self, X, reset=False, skip_check_array=_is_on_device(X))
        if not _is_on_device(X):
            return X @ self.coef_ + self.intercept_
        xp = get_array_namespace(X)
        return xp.astype(X, xp.float64, copy=False) @ copy_to_device(self.coef_, X) + self.intercept_

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R², which is computed where X is."""
        _check_row_alignment(X, y, sample_weight)
        if not _is_on_device(X):
            return float(super().score(X, y, sample_weight))
        predicted, xp = self.predict(X), get_array_namespace(X)
        _, actual, weights = self._build_dataset(X, y, sample_weight, reset=False).arrays
        if weights is None:
            weights = xp.ones_like(actual)
        mean = xp.sum(weights * actual) / xp.sum(weights)
        residual_squares, total_squares = (
            float(xp.sum(weights * (actual - estimate) ** 2)) for estimate in (predicted, mean)
        )
        return (
            1 - residual_squares / total_squares if total_squares else float(not residual_squares)
        )  # as scikit-learn scores a constant target

    def _validate_parameters(self) -> Estimator:
        """Check `fit_intercept` and `solver`, and return the solver to fit with."""
        require(
            isinstance(self.fit_intercept, bool | np.bool_),
            f"fit_intercept must be True or False, not {self.fit_intercept!r}.",
        )
        solver = LeastSquares() if self.solver is None else self.solver
        require(isinstance(solver, Estimator), f"solver must be None or a solver such as lw.Ridge(), not {solver!r}.")
        try:
            solver = replace(solver)  # validates the settings that `set_params` stored
        except (TypeError, AttributeError) as error:
            raise LeastwiseError(f"A setting of solver={solver!r} has the wrong type: {error}.") from None
        return MinimumNorm() if solver == LeastSquares() else solver

    def _build_dataset(self, X: Any, y: Any, weights: Any, reset: bool) -> ArrayDataset:
        _check_row_alignment(X, y, weights)
        if _is_on_device(X):
            xp = get_array_namespace(X)
            validate_data(self, X, reset=reset, skip_check_array=True)
            y, weights = (
                None if vector is None else xp.asarray(vector, dtype=xp.float64, device=X.device)
                for vector in (y, weights)
            )
            shapes = {tuple(vector.shape) for vector in (y, weights) if vector is not None}
            require(
                y is not None and X.ndim == 2 and shapes == {X.shape[:1]},
                "X must be a matrix with a row for each y and weight.",
            )
        else:
            # The sufficient statistics reveal NaN and infinity, which saves a pass over X.
            X, y = validate_data(self, X, y, reset=reset, y_numeric=True, ensure_all_finite=False)
            y = y.astype(np.float64, copy=False)
            weights = None if weights is None else _check_sample_weight(weights, X, dtype=np.float64)
        if weights is not None:
            xp = get_array_namespace(weights)
            require(
                bool(xp.all(weights >= 0)) and bool(xp.any(weights > 0)),
                "sample_weight must not be negative, or all zero.",
            )
        features = getattr(self, "feature_names_in_", [f"x{i}" for i in range(X.shape[1])])
        return ArrayDataset(deduplicate_names([*features, "y", "weight"]), Arrays(X, y, weights))

    def _set_fitted_attributes(self, model: Model) -> Self:
        fit = model._fit
        estimates = dict(zip(fit.design.keys, to_float64(fit.predictor.estimates).tolist(), strict=True))
        self.model_ = model
        self.coef_ = np.array([estimates.get(ColumnKey(part), 0.0) for part in fit.equations.statistics.spec.parts])
        self.intercept_ = estimates.get(ColumnKey(ONE), 0.0)
        if fit.solution.is_unconverged or fit.predictor.left_out.any():
            warnings.warn(" ".join(fit.solution.notes), stacklevel=3)
        return self


def _check_row_alignment(*arrays: Any) -> None:
    """Raise if conversion to plain arrays would lose a mask, or an index that orders the rows differently."""
    is_masked = any(np.ma.is_masked(array) for array in arrays if isinstance(array, np.ndarray))
    require(not is_masked, "The data has masked values. Leave those rows out, or pass a dict of columns to lw.fit.")
    indexes = [array.index for array in arrays if hasattr(array, "iloc")]
    for index in indexes[1:]:
        is_reordered = len(index) == len(indexes[0]) and not index.equals(indexes[0]) and index.isin(indexes[0]).all()
        require(
            not is_reordered,
            "X, y and the weights have the same index in different orders. To pair rows by it, pass y.loc[X.index]; "
            "to pair them by position, pass y.to_numpy().",
        )


def _is_on_device(array: Any) -> bool:
    return bool(is_array_api_obj(array)) and not is_on_host(array) and hasattr(array, "__dlpack__")

"""The estimator interface, with its input and result types."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np

from leastwise.covariance.covariance_spec import CovarianceSpec
from leastwise.design.selection import TrainingDataset
from leastwise.results.inference import Inference
from leastwise.results.predictor import Predictor
from leastwise.sufficient_statistics.moments import SufficientStatistics
from leastwise.sufficient_statistics.normal_equations import NormalEquations

TestName = Literal["first stage", "Wu-Hausman", "Sargan"]
PathTable = dict[str, Sequence[bool | int | float | str | list[str] | None]]  # the table of candidate fits, by column


def declare_setting[Value](default: Value, help_text: str) -> Value:
    """Declare an estimator's setting, with its `default` and its command-line `help_text`."""
    return field(default=default, hash=False, metadata={"help": help_text})


@dataclass(frozen=True, eq=False)
class FitContext:
    equations: NormalEquations
    dataset: TrainingDataset | None = None  # for further passes; None when a model is updated without its old rows
    covariance_spec: CovarianceSpec = field(default_factory=CovarianceSpec)
    folds: Sequence[SufficientStatistics] = ()  # for tuning; they sum to the statistics of `equations`
    is_fold: bool = False  # a fold's model is used only for prediction


@dataclass(frozen=True)
class InstrumentTest:
    """The result of an instrument diagnostic. Undefined values are None."""

    test: TestName
    term: str | None
    statistic: float | None
    df_num: int
    df_den: int | None
    p: float | None
    strength: float | None = None  # first stage only: its F, or the conditional F if that is smaller

    @classmethod
    def from_statistic(
        cls,
        test: TestName,
        term: str | None,
        statistic: float,
        df_num: int,
        df_den: float,
        p: float,
        strength: float = math.nan,
    ) -> Self:
        def nan_to_none(value: float) -> float | None:
            return None if math.isnan(value) else value

        return cls(
            test,
            term,
            nan_to_none(statistic),
            df_num,
            None if math.isnan(df_den) else int(df_den),
            nan_to_none(p),
            nan_to_none(strength),
        )


@dataclass(frozen=True, eq=False)
class EstimatorResult:
    title: str  # the estimator's display name
    predictor: Predictor
    inference: Inference | None = None
    chose_terms: bool = False  # whether term selection was applied
    redundant: tuple[str, ...] = ()  # columns dropped as collinear before term selection
    is_unconverged: bool = False  # whether the fit did not converge, or its optimum is not unique
    alpha: float | None = None
    costs: Sequence[float] = ()  # after each iteration, from 0
    path: PathTable = field(default_factory=dict)
    instruments: tuple[InstrumentTest, ...] = ()
    notes: tuple[str, ...] = ()
    # Penalised fits only, and not saved: returns H, such that a centred row x of weight w has leverage w |H x|².
    hat: Callable[[], np.ndarray] | None = None


class PathPlot(NamedTuple):
    """The data for a plot of a regularisation or selection path."""

    title: str
    x_label: str
    y_label: str
    x: np.ndarray
    lines: np.ndarray  # one column per line
    chosen: float  # on the x axis
    logarithmic: bool  # whether x is a penalty strength rather than a count


@dataclass(frozen=True)
class Estimator(ABC):
    supports_inference: ClassVar[bool] = True  # whether its fits can have standard errors
    reads_rows: ClassVar[bool] = False  # whether it needs the rows as well as the sufficient statistics
    aliases: ClassVar[tuple[str, ...]] = ()  # command-line aliases

    @property
    def requires_tuning(self) -> bool:
        """Whether `fit` needs folds."""
        return False

    @property
    def has_leverage(self) -> bool:
        """Whether its fit is a projection, which HC2 and HC3 errors assume."""
        return True

    def validate_equations(self, equations: NormalEquations) -> None:  # noqa: B027 (some methods accept any problem)
        """Raise an error if `equations` cannot be solved, before any expensive work."""

    @abstractmethod
    def estimate_rounding_error(self, equations: NormalEquations) -> float:
        """Estimate the relative error in the results due to rounding in the sufficient statistics."""

    @abstractmethod
    def fit(self, context: FitContext) -> EstimatorResult: ...

    def freeze_hyperparameters(self, result: EstimatorResult) -> Self:
        """Return a copy with the hyperparameters that were tuned for `result`, so that it needs no folds."""
        return self

    def build_path_plot(self, result: EstimatorResult) -> PathPlot | None:
        return None

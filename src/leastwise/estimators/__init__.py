"""The estimators. Each is a frozen dataclass of settings that extends `Estimator`.

To register one for the Python API, the command line and model files, import it here and add it to `__all__`.
"""

from leastwise.estimators.base import Estimator
from leastwise.estimators.descent import GradientDescent
from leastwise.estimators.least_squares import LeastSquares, MinimumNorm
from leastwise.estimators.losses import Huber, Quantile
from leastwise.estimators.penalised import ElasticNet, Lasso, Ridge
from leastwise.estimators.shrinkage import Shrinkage
from leastwise.estimators.subset import Subset
from leastwise.estimators.two_stage import TwoStage

__all__ = [
    "LeastSquares",
    "GradientDescent",
    "Ridge",
    "Lasso",
    "ElasticNet",
    "Shrinkage",
    "Subset",
    "Huber",
    "Quantile",
]

PUBLIC_ESTIMATORS: list[type[Estimator]] = [globals()[name] for name in __all__]
ESTIMATORS_BY_NAME: dict[str, type[Estimator]] = {estimator.__name__: estimator for estimator in PUBLIC_ESTIMATORS}
ESTIMATORS_BY_NAME[MinimumNorm.__name__] = MinimumNorm  # the scikit-learn adapter's default
ESTIMATORS_BY_NAME[TwoStage.__name__] = TwoStage

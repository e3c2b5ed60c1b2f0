"""The Python interface: it translates arguments and holds no logic of its own."""

from leastwise import estimators
from leastwise.api.entry_points import compare, explore, fit, load, rolling, source, write_workbook
from leastwise.api.grouped import GroupedModel
from leastwise.api.model import Model
from leastwise.covariance.covariance_spec import DriscollKraay, NeweyWest
from leastwise.errors import DataError, FormulaError, LeastwiseError, ModelFileError
from leastwise.estimators import *  # noqa: F403

__all__ = [
    "DataError",
    "DriscollKraay",
    "FormulaError",
    "GroupedModel",
    "LeastwiseError",
    "Model",
    "ModelFileError",
    "NeweyWest",
    "compare",
    "explore",
    "fit",
    "load",
    "rolling",
    "source",
    "write_workbook",
]
__all__ += estimators.__all__

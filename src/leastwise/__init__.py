"""Multiple linear regression on tables of any size: exact, fast and explained."""

from importlib import import_module
from typing import TYPE_CHECKING

from leastwise.errors import make_missing_extra_error

__version__ = "0.1.0"

if TYPE_CHECKING:
    from leastwise.api import *  # noqa: F403
    from leastwise.estimators import *  # noqa: F403
    from leastwise.sklearn_adapter import LinearRegression as LinearRegression
else:
    # Names load on first use, so that the command line can prepare for the heavy imports.
    def __getattr__(name: str) -> object:
        if name == "LinearRegression":
            try:
                return import_module("leastwise.sklearn_adapter").LinearRegression
            except ImportError:
                raise make_missing_extra_error("LinearRegression", "sklearn") from None
        if name == "__all__" or (name[0] != "_" and name in import_module("leastwise.api").__all__):
            return getattr(import_module("leastwise.api"), name)
        raise AttributeError(f"module 'leastwise' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*import_module("leastwise.api").__all__, "LinearRegression", "__version__"]

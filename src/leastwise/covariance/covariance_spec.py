"""The supported types of standard error."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from leastwise.errors import require
from leastwise.formatting import format_list


class CovarianceType(StrEnum):
    CLASSICAL = "classical"
    HC0 = "HC0"
    HC1 = "HC1"
    HC2 = "HC2"
    HC3 = "HC3"
    CLUSTERED = "clustered"
    NEWEY_WEST = "newey-west"
    DRISCOLL_KRAAY = "driscoll-kraay"

    @property
    def is_hac(self) -> bool:
        return self in (CovarianceType.NEWEY_WEST, CovarianceType.DRISCOLL_KRAAY)

    @property
    def allows_correlation(self) -> bool:
        return self is CovarianceType.CLUSTERED or self.is_hac


_SE_NAMES = [kind.value for kind in CovarianceType if kind is not CovarianceType.CLUSTERED]


@dataclass(frozen=True)
class HacSpec:
    lags: int | None = None

    def __post_init__(self) -> None:
        is_valid_count = isinstance(self.lags, int | np.integer) and self.lags >= 0
        require(self.lags is None or is_valid_count, "lags must be a whole number that is not negative.")


class NeweyWest(HacSpec):
    """Errors that allow for correlation within a series, up to `lags` periods apart; by default 4 (T / 100)^(2/9)."""


class DriscollKraay(HacSpec):
    """Errors that allow for correlation across a panel's series too; by default up to T^(1/4) periods apart."""


@dataclass(frozen=True)
class CovarianceSpec:
    kind: CovarianceType = CovarianceType.CLASSICAL
    lags: int | None = None

    @classmethod
    def from_option(cls, se: str | HacSpec) -> CovarianceSpec:
        if isinstance(se, HacSpec):
            return cls(
                CovarianceType.NEWEY_WEST if isinstance(se, NeweyWest) else CovarianceType.DRISCOLL_KRAAY, se.lags
            )
        require(se in _SE_NAMES, f"se must be {format_list(_SE_NAMES, word='or', most=9)}, not {se!r}.")
        return cls(CovarianceType(se))

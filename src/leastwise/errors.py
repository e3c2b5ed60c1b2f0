"""The exceptions of leastwise. Each message names the cause and the remedy."""

from collections.abc import Collection


class LeastwiseError(ValueError):
    """An invalid request. The base class of all leastwise errors."""


class FormulaError(LeastwiseError):
    """An invalid formula or hypothesis."""


class DataError(LeastwiseError):
    """Data that cannot be read or fitted."""


class TooFewRows(DataError):
    """The data has too few rows for the requested fit."""


class ModelFileError(LeastwiseError):
    """A model file that is corrupt, in another format or of a newer version."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise LeastwiseError(message)


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    require(value in tuple(choices), f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def make_missing_extra_error(purpose: str, extra: str) -> LeastwiseError:
    return LeastwiseError(f"{purpose} needs the {extra!r} extra. In leastwise's folder, run: pip install '.[{extra}]'")


def check_consistency(condition: object) -> None:
    """Raise ValueError unless `condition` holds. Loading a model file converts it to ModelFileError."""
    if not condition:
        raise ValueError("its parts do not fit together")

"""The options that select an estimator, generated from the registered estimators and their settings."""

import re
from collections.abc import Mapping
from dataclasses import asdict, fields, make_dataclass
from typing import TYPE_CHECKING, Annotated, get_args, get_origin

from leastwise.cli.option_groups import make_option, parse_assignments
from leastwise.errors import LeastwiseError
from leastwise.estimators import PUBLIC_ESTIMATORS
from leastwise.estimators.base import Estimator
from leastwise.estimators.constraints import Bound
from leastwise.formatting import format_list

_ESTIMATORS_BY_NAME = {
    re.sub(r"(?<=[a-z])(?=[A-Z])", "-", estimator.__name__).lower(): estimator for estimator in PUBLIC_ESTIMATORS
}
_DEFAULT_SOLVER = "least-squares"
_OTHER_SOLVERS = [name for name in _ESTIMATORS_BY_NAME if name != _DEFAULT_SOLVER]
_SOLVER_CHOICES = format_list(
    [f"{_DEFAULT_SOLVER} (default)", *_OTHER_SOLVERS], most=len(_ESTIMATORS_BY_NAME), word="or"
)
# Settings with the same name share one option, so they must have the same meaning in every estimator.
_SETTINGS = {setting.name: setting for estimator in PUBLIC_ESTIMATORS for setting in fields(estimator)}


def _is_mapping(name: str) -> bool:
    """Whether a setting maps terms to values, and so is given as repeated TERM=VALUE."""
    return any(get_origin(member_type) is Mapping for member_type in get_args(_SETTINGS[name].type))


def _build_option_annotation(name: str) -> object:
    setting = _SETTINGS[name]
    option_type = list[str] if _is_mapping(name) else setting.type
    return Annotated[option_type | None, make_option("Solver", setting.metadata["help"], _format_flag(name))]  # type: ignore[operator]


def _format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


class _SolverOptionsBase:
    solver: str | None

    def build_estimator(self) -> Estimator | None:
        settings = {name: value for name, value in asdict(self).items() if value is not None}  # type: ignore[call-overload]
        if not settings:
            return None
        estimator_class = _find_estimator_class(settings.pop("solver", _DEFAULT_SOLVER))
        for name in settings:
            flag = _format_flag(name)
            if not _has_setting(estimator_class, name):
                others = format_list(
                    (solver_name for solver_name, other in _ESTIMATORS_BY_NAME.items() if _has_setting(other, name)),
                    word="or",
                )
                raise LeastwiseError(
                    f"{flag} does not apply to {self.solver or _DEFAULT_SOLVER}. It goes with --solver {others}."
                )
            if name == "bounds":
                settings[name] = _parse_bounds(settings[name])
            elif _is_mapping(name):
                settings[name] = _parse_term_values(settings[name], flag)
        return estimator_class(**settings)


def _has_setting(estimator_class: type[Estimator], name: str) -> bool:
    return any(setting.name == name for setting in fields(estimator_class))


def _find_estimator_class(solver_name: str) -> type[Estimator]:
    normalized_name = re.sub("[-_]", "", solver_name.lower())
    for name, estimator_class in _ESTIMATORS_BY_NAME.items():
        if normalized_name in (name.replace("-", ""), *estimator_class.aliases):
            return estimator_class
    raise LeastwiseError(f"--solver must be {_SOLVER_CHOICES}, not {solver_name!r}.")


def _parse_term_values(items: list[str], flag: str) -> dict[str, float]:
    try:
        return {term: float(value) for term, value in parse_assignments(items, flag, "area=100").items()}
    except ValueError:
        raise LeastwiseError(f"Write {flag} as in {flag} area=100.") from None


def _parse_bounds(items: list[str]) -> dict[str, Bound]:
    bounds = {}
    for term, text in parse_assignments(items, "--bounds", "tv=0:").items():
        try:
            low, high = (float(end) if end.strip() else None for end in text.split(":"))
        except ValueError:
            raise LeastwiseError("Write --bounds as in --bounds tv=0: or --bounds price=-2:0.") from None
        bounds[term] = (low, high)
    return bounds


if TYPE_CHECKING:
    SolverOptions = _SolverOptionsBase
else:
    _OPTIONS = [("solver", Annotated[str | None, make_option("Solver", f"{_SOLVER_CHOICES}.")], None)]
    _OPTIONS += [(name, _build_option_annotation(name), None) for name in _SETTINGS]
    SolverOptions = make_dataclass("Solving", _OPTIONS, bases=(_SolverOptionsBase,), frozen=True)

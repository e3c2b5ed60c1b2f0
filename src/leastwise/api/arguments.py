"""Arguments that several calls share."""

import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from itertools import chain, repeat

from leastwise.errors import require
from leastwise.files import reject_password
from leastwise.sources.formats.databases import is_url

_DATA_PARAMETERS = frozenset({"data", "more", "future", "arguments"})  # the last is the command line's DATA


def normalize_column_names(given: str | Sequence[str] | None) -> tuple[str, ...]:
    """Convert None, one column name or a sequence of names to a tuple."""
    if given is None:
        return ()
    names = (given,) if isinstance(given, str) else given
    are_names = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    require(are_names, "Give columns by their names.")
    return tuple(names)


def check_urls(arguments: Iterable[tuple[str, object]]) -> None:
    """Refuse a URL with a password in any (name, value) pair, except as data, whose errors omit the password."""
    for name, value in arguments:
        for item in value if isinstance(value, list | tuple) else [value]:
            if not isinstance(item, str | os.PathLike):
                break  # a list of rows may be long
            if not (name in _DATA_PARAMETERS and isinstance(item, str) and is_url(item)):
                reject_password(name, item)


def guard_function[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Apply `check_urls` to the arguments of every call."""
    # `inspect.signature` would evaluate annotations, which resolves their lazy imports.
    names = function.__code__.co_varnames[: function.__code__.co_argcount]

    @wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        check_urls([*zip(chain(names, repeat("an argument")), args, strict=False), *kwargs.items()])
        return function(*args, **kwargs)

    return call


def guard_methods[Class: type](cls: Class) -> Class:
    """Apply `guard_function` to every public method."""
    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and not name.startswith("_"):
            setattr(cls, name, guard_function(member))
    return cls

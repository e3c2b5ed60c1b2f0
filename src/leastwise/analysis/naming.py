"""Heuristics that infer a numeric column's role from its name."""

import re

from leastwise.sources.dataset import ValueRange
from leastwise.sources.names import split_name_words

_IDENTIFIER = re.compile(r"\b(id|uid|uuid|guid)$|^unnamed 0$")
_COUNTER = re.compile(
    r"(row|obs|case|record|serial|s|sl|sr) ?(no|nr|num|number|index)|"
    r"no|nr|num|number|row|rownames?|index|idx|obs|order|case|key|record|serial|"  # the empty alternative matches "#"
)
_TIME = re.compile(r"\b(time|timestamp|trend|period|year|quarter|month|week|day|hour|date|datetime)\b")
_LABEL = re.compile(
    r"(\b(zip|plz|fips|naics|sic|postal|region|district|county|state|country|province|borough|ward|zone|store|shop|site|"
    r"branch|dept|department|group|category|type|cluster|segment|batch|block|species|race|ethnicity|occupation|"
    r"industry|sector|season|channel|origin|diet|treatment|subject|patient|participant)|code|\b(p|sub)?class)"
    r"( (no|nr|num|number))?$"
)
_SERIAL = re.compile(r"(\b(zip|plz|fips|naics|sic|postal|no|nr|num|number)|code)$")
_QUANTITY = re.compile(
    r"\b(per|of|in|on|at|by|to|for|with|from|since|until|before|after|last|first|n|num|number|count|total|lines|age|"
    r"years|months|weeks|days|hours|minutes|miles|km|dist|distance|pop|population|income|avg|mean|median) "
)
_CALENDAR = {  # name patterns and their valid ranges
    r"(month|mo|mon|mnth|monat|mes)( (no|num|number|of year|sold|built|born))?": ValueRange(0, 12),
    r"(quarter|qtr)( (no|num|number|of year))?": ValueRange(1, 4),
    r"week ?day|day ?of ?(the )?week|dow|wday": ValueRange(0, 7),
    r"(hour|hr)( of day)?": ValueRange(0, 24),
}


def is_identifier(name: str) -> bool:
    return bool(_IDENTIFIER.search(split_name_words(name)))


def is_counter(name: str) -> bool:
    return bool(_COUNTER.fullmatch(split_name_words(name)))


def is_time(name: str) -> bool:
    return bool(_TIME.search(split_name_words(name)))


def is_label(name: str) -> bool:
    """Return whether `name` suggests category codes, as zip does and miles_to_store does not."""
    words = split_name_words(name)
    return bool(_LABEL.search(words)) and not _QUANTITY.search(words)


def is_serial(name: str) -> bool:
    """Return whether `name` implies category codes, whatever their cardinality and magnitude."""
    return is_label(name) and bool(_SERIAL.search(split_name_words(name)))


def get_calendar_range(name: str) -> ValueRange | None:
    """Return the valid range if `name` suggests a date component, or else None."""
    for pattern, value_range in _CALENDAR.items():
        match = re.search(rf"\b({pattern})$", split_name_words(name))
        if match and not _QUANTITY.search(match.string[: match.start()]):
            return value_range
    return None

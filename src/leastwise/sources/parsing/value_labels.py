"""The labels that Stata, SPSS and SAS files give to codes."""

from collections.abc import Mapping, Sequence
from typing import Any

from leastwise.errors import DataError
from leastwise.formatting import format_list, quote_text
from leastwise.sources.options import format_type_option


def reconcile_labels(name: str, declared: Sequence[Mapping[Any, str]]) -> list[Mapping[Any, str]]:
    """Return the labels by which to read each file's codes. A file that lacks a label takes it from the others."""
    pairs = {(code, label) for labels in declared for code, label in labels.items()}
    shared = dict(pairs)
    if len(shared) == len(pairs):
        return [shared] * len(declared)
    if all(declared) and len({label for _, label in pairs}) < len(pairs):
        return list(declared)  # the same labels have other codes, so each file was numbered by itself
    code = min(code for code, label in pairs if shared[code] != label)
    conflicting_labels = format_list(
        quote_text(label) for labelled_code, label in sorted(pairs) if labelled_code == code
    )
    raise DataError(
        f"In column {quote_text(name)}, the code {str(code).removesuffix('.0')} is labelled {conflicting_labels} in "
        f"different files. To go by the labels, pass {format_type_option(name, 'text')}; to go by the codes, pass "
        f"{format_type_option(name, 'number')}."
    )

"""Match requested column names to those of the data."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import cached_property

from leastwise.errors import DataError
from leastwise.formatting import format_list, quote_text, suggest_names


def normalize_string(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").replace("\u202f", " ").strip()


def casefold_name(name: str) -> str:
    """Normalize the letter case, character width and whitespace of `name`."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def split_name_words(name: str) -> str:
    """Convert saleDate and SALE_DATE to "sale date"."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name).strip().lower()


class MissingColumnError(DataError):
    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


class Header:
    """A table's column names, which may have duplicates. `labels` holds the deduplicated names."""

    def __init__(
        self, names: Iterable[object], owner: str = "the data", doubt: str = "", index: Iterable[str] = ()
    ) -> None:
        self.names = [str(name) for name in names]
        self.owner = owner
        self.error_hint = doubt  # error hint for when the header may have been misdetected
        self.index = frozenset(index)  # row-label columns, which are used only when named explicitly
        self.counts = Counter(self.names)
        self.labels = self.names if len(self.counts) == len(self.names) else deduplicate_names(self.names)

    @property
    def named(self) -> list[str]:
        return [name for name in self.counts if name.strip() and name not in self.index]

    @cached_property
    def _names_by_key(self) -> dict[str, list[str]]:
        names_by_key: dict[str, list[str]] = {}  # keys omit a header's leading "#"
        for name in self.counts:
            names_by_key.setdefault(casefold_name(name).lstrip("# "), []).append(name)
        return names_by_key

    def matches(self, name: str) -> list[str]:
        return [name] if name in self.counts else self._names_by_key.get(casefold_name(name).lstrip("# "), [])

    def find(self, name: str) -> str:
        """Return the data's spelling of `name`. An exact match takes priority over a case-insensitive one."""
        matching_names = self.matches(name)
        if not matching_names:
            hint = suggest_names(name, self.named, "columns")
            if self.error_hint and not hint.endswith("?"):
                hint += f" {self.error_hint}"
            raise MissingColumnError(f"There is no column {quote_text(name)} in {self.owner}. {hint}", name)
        if len(matching_names) > 1:
            raise DataError(
                f"{quote_text(name)} could be {format_list(map(quote_text, matching_names), word='or')}. Spell it "
                "exactly."
            )
        if (duplicate_count := self.counts[matching_names[0]]) > 1:
            raise DataError(
                f"There are {duplicate_count} columns named {quote_text(name)} in {self.owner}. Rename all but one."
            )
        return matching_names[0]


def deduplicate_names(names: Iterable[str]) -> list[str]:
    labels: dict[str, None] = {}
    duplicate_counts: Counter[str] = Counter()
    for name in names:
        label = name
        while label in labels:
            duplicate_counts[name] += 1
            label = f"{name}_{duplicate_counts[name] + 1}"
        labels[label] = None
    return list(labels)

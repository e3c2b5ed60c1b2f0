"""Which rows of a table are totals of other rows.

A row is a total only if its label says so and its numbers prove it. Small numbers add up by chance, so the proof is
measured in bits: a cell that equals a sum to one part in 2^b gives b bits.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from leastwise.sources.parsing.total_evidence import IN_NUMBER_COLUMN, LAST_ROW_COUNT, TotalRowEvidence

_MIN_BITS = 14
_MIN_BITS_OF_GRAND_TOTAL = 5  # of a row that is labelled as a sum, and covers all the other rows
_MAX_BITS_PER_CELL = 20
_MIN_ROWS_WITHOUT_LABEL = 8  # that a total under another name must cover
_MAX_CONSECUTIVE_MISMATCHES = 20  # labelled rows that do not add up, after which only the last rows are tried
_MAX_OPEN_GROUPS = 1_000
_POWERS_OF_TEN = 10.0 ** np.arange(6, -13, -1)
_SUM_LABELS = ("sum", "all", "blank")


@dataclass(frozen=True)
class Totals:
    """Row indices, from 0 below the header."""

    rows: tuple[int, ...] = ()
    unproven: tuple[int, ...] = ()  # rows that add up beyond chance, but not in the way that the rule requires
    uncovered: tuple[int, ...] = ()  # a few rows after a total of all the others, such as last year's figures
    last_is_labelled: bool = False  # whether the last row is labelled as a sum, but is data
    ordinary_labels: frozenset[str] = frozenset()  # those that recur as levels


def find_totals(evidence: TotalRowEvidence, is_whole_table: bool, has_name_columns: bool) -> Totals:
    evidence = evidence[evidence.value_counts.any(axis=1)]
    evidence = evidence[evidence.row_indices.argsort()]  # a cluster merges batches in any order
    if len(evidence) < 3 or not (has_name_columns or (evidence.labels != "").any()):
        return Totals()
    with np.errstate(all="ignore"):
        search = _TotalSearch(evidence)
        for start in search.list_summary_starts() if is_whole_table else [len(evidence)]:
            is_total, is_unproven = search.find_sums(start, is_whole_table)
            if start == len(evidence) or search.is_summary(start, is_total):
                break
    is_total[start:] = True
    is_total[-1] |= is_whole_table and evidence.labels[-1] == IN_NUMBER_COLUMN  # it could not be data anyway
    ordinary = frozenset(label for label in evidence.labels[~is_total].tolist() if search.label_counts[label] > 1)
    total_indices = np.flatnonzero(is_total)
    after = evidence.row_indices[total_indices[-1] + 1 :] if is_whole_table and len(total_indices) == 1 else ()
    is_uncovered = 0 < len(after) <= LAST_ROW_COUNT and search.covers_rows_above(int(total_indices[0]), 2 * len(after))
    return Totals(
        tuple(evidence.row_indices[is_total].tolist()),
        tuple(evidence.row_indices[is_unproven].tolist()),
        tuple(map(int, after)) if is_uncovered else (),
        search.statistics[-1] == "sum" and not is_total[-1] and evidence.labels[-1] not in ordinary,
        ordinary,
    )


def get_precision(values: np.ndarray) -> np.ndarray:
    """Return the power of ten that each value is rounded to."""
    scaled = np.abs(values)[..., None] / _POWERS_OF_TEN
    is_whole = np.abs(scaled - scaled.round()) <= 1e-13 * scaled
    return np.where(is_whole.any(axis=-1), _POWERS_OF_TEN[is_whole.argmax(axis=-1)], _POWERS_OF_TEN[-1])


class _TotalSearch:
    def __init__(self, evidence: TotalRowEvidence) -> None:
        self.evidence = evidence
        self.values = np.where(evidence.value_counts > 0, evidence.sums, np.nan)
        labels = evidence.labels.tolist()
        self.statistics = np.array([label.partition(":")[0] for label in labels])
        self.label_counts = Counter(filter(None, labels))

    @cached_property
    def moments(self) -> np.ndarray:
        """For each entry and column: the sum, the count of values, and the count of those that are not zero."""
        sums, counts = self.evidence.sums, self.evidence.value_counts
        return np.stack([sums, counts, counts * (sums != 0)], axis=1)

    @cached_property
    def sample(self) -> np.ndarray:
        """Some ordinary rows, without the first and the last, which may be totals under another name."""
        is_ordinary = (self.evidence.row_counts == 1) & (self.statistics == "")
        return self.evidence.sums[1:-1][is_ordinary[1:-1]][:200] if is_ordinary[1:-1].any() else self.evidence.sums[:1]

    @cached_property
    def steps(self) -> np.ndarray:
        """Each column's precision."""
        return np.minimum(get_precision(self.sample[:50]).min(axis=0), get_precision(self.sample[-1]))

    @cached_property
    def is_independent(self) -> np.ndarray:
        """Flag the columns that are not proportional to an earlier one, as a cost is to a quantity."""
        shares = self.sample / np.abs(self.sample).sum(axis=0)
        distances = np.abs(shares[:, :, None] - shares[:, None, :]).sum(axis=0)
        # Where they nearly are, the second adds up by chance unless its own variation spans many digits.
        step_counts = np.abs(self.sample).sum(axis=0) / self.steps
        is_proportional = (distances < 0.15) & (distances * np.maximum.outer(step_counts, step_counts) < 1_000)
        return ~np.tril(is_proportional | (distances < 1e-6), -1).any(axis=1) | (len(self.sample) < 2)

    def list_summary_starts(self) -> list[int]:
        """Return where a final block of means, medians and the like could start, the longest block first."""
        end = start = len(self.evidence)
        while start > max(end - LAST_ROW_COUNT, 2) and self.label_counts[self.evidence.labels[start - 1]] == 1:
            start -= 1
        return [*(index for index in range(start, end) if self.statistics[index] not in ("sum", "blank")), end]

    def is_summary(self, start: int, is_total: np.ndarray) -> bool:
        """Whether the rows from `start` on follow a total, or one of them is the statistic that it names."""
        statistics = self.statistics[start:]
        if is_total[start - 1] and not np.isin(statistics, _SUM_LABELS).any():
            return True
        data = self.evidence[:start][~is_total[:start]]
        individual = np.ma.masked_array(data.sums, data.value_counts == 0)[data.row_counts == 1]
        mean = data.sums.sum(axis=0) / data.value_counts.sum(axis=0)
        expected = {"mean": mean, "all": mean, "sum": data.sums.sum(axis=0)}
        if len(individual) == len(data):
            expected |= {"median": np.ma.median(individual, axis=0), "sd": individual.std(axis=0, ddof=1)}
        standard_deviations = individual.std(axis=0).filled(0)
        for row, statistic in zip(self.values[start:], statistics, strict=True):
            steps = np.fmin(get_precision(row), self.steps)
            is_equal = np.abs(row - np.ma.filled(expected.get(statistic, np.nan), np.nan)) <= _add_float32_error(
                steps / 2, row
            )
            bits = np.log2(2 * standard_deviations / steps).clip(0, _MAX_BITS_PER_CELL)
            if (is_equal | np.isnan(row)).all() and bits[is_equal & self.is_independent].sum() >= _MIN_BITS:
                return True
        return False

    def covers_rows_above(self, index: int, min_row_count: int) -> bool:
        is_sum, _ = self._compare_with_sums(index, self.moments[:index].sum(axis=0, keepdims=True))
        return bool(is_sum[0]) and self.evidence.row_counts[:index].sum() > min_row_count

    def find_sums(self, stop: int, is_whole_table: bool) -> tuple[np.ndarray, np.ndarray]:
        """Flag the totals among the entries before `stop`, and the unproven ones."""
        is_total, is_unproven = np.zeros((2, len(self.evidence)), bool)
        for direction in (1, -1):  # totals below their rows, then totals above them
            subtotals, unproven = self._find_subtotals(np.flatnonzero(~is_total[:stop])[::direction])
            is_total[subtotals] = is_unproven[unproven] = True
        if is_whole_table:
            self._flag_grand_total(np.flatnonzero(~is_total[:stop]), is_total, is_unproven)
        return is_total, is_unproven & ~is_total

    def _find_subtotals(self, order: np.ndarray) -> tuple[list[int], list[int]]:
        """Return the labelled entries that add up the entries before them in `order`, and the unproven ones."""
        positions = np.flatnonzero(np.isin(self.statistics[order], _SUM_LABELS))
        if not len(positions):
            return [], []
        cumulative = self.moments[order].cumsum(axis=0)
        removed = np.zeros_like(cumulative[0])  # the part of `cumulative` that comes from totals
        group_starts, previous_label = [removed], removed  # cumulative moments of the data at each
        exact_bits, partial_bits, mismatch_count, is_nested = {}, {}, 0, -1
        for position in positions.tolist():
            if mismatch_count > _MAX_CONSECUTIVE_MISMATCHES and position < len(order) - LAST_ROW_COUNT:
                continue
            index = int(order[position])
            before = cumulative[position] - self.moments[index] - removed
            # Only a row that follows a total can close several groups.
            open_groups = group_starts[-_MAX_OPEN_GROUPS if is_nested == position else -1 :]
            starts = np.array([previous_label, *open_groups[::-1], group_starts[0]])
            is_sum, bits = self._compare_with_sums(index, before - starts)
            # In a column of few distinct values, any of them is often the sum of two others.
            bits = bits * self.is_independent * ~(self.sample == self.values[index]).any(axis=0)
            if is_sum.any():
                exact_bits[index], mismatch_count, is_nested = bits[is_sum.argmax()].sum(), 0, position + 1
                removed = removed + self.moments[index]
                group_starts.append(before)
                previous_label = before
            else:
                mismatch_count += 1
                previous_label = before + self.moments[index]
                if self.statistics[index] == "sum" and bits.sum(axis=1).max() >= _MIN_BITS:
                    partial_bits[index] = bits.sum(axis=1).max()
        totals = self._select_proven(exact_bits, len(positions))
        labels = set(self.evidence.labels[totals].tolist())
        stale = [index for index in order[positions].tolist() if self.evidence.labels[index] in labels]
        return totals, [*stale, *self._select_proven(partial_bits, len(positions))]

    def _select_proven(self, bits_by_entry: dict[int, float], candidate_count: int) -> list[int]:
        """Return the entries if together they are beyond chance, but none whose label is mostly an ordinary level."""
        labels = self.evidence.labels
        match_counts = Counter(labels[index] for index in bits_by_entry)
        kept = [index for index in bits_by_entry if 2 * match_counts[labels[index]] > self.label_counts[labels[index]]]
        chance_bits = len(kept) * np.log2(candidate_count / max(len(kept), 1))
        return kept if sum(bits_by_entry[index] for index in kept) - chance_bits >= _MIN_BITS else []

    def _flag_grand_total(self, indices: np.ndarray, is_total: np.ndarray, is_unproven: np.ndarray) -> None:
        """Flag a first, last or uniquely labelled entry that is the sum of all the other `indices`."""
        evidence = self.evidence
        labelled = [i for i in indices[self.statistics[indices] == "sum"] if self.label_counts[evidence.labels[i]] == 1]
        for index in dict.fromkeys([*indices[-1:], *indices[:1], *labelled[:LAST_ROW_COUNT]]):
            others = indices[indices != index]
            ratios = evidence.magnitudes[index] / evidence.magnitudes[others].max(axis=0, initial=0)
            if index not in labelled and np.count_nonzero(ratios > 1) < 2:
                continue
            covered = self.moments[others].sum(axis=0)
            # With unlabelled subtotals among them, the other rows add up to a multiple of the total.
            is_sum, bits = self._compare_with_sums(index, covered / np.array([1, 2, 3])[:, None, None])
            bits = bits * (ratios > 1)
            independent_bits = bits * self.is_independent
            is_proven = independent_bits.sum(axis=1) >= _MIN_BITS
            is_labelled_sum = is_sum & (bits.sum(axis=1) >= _MIN_BITS_OF_GRAND_TOTAL) & (index in labelled)
            has_many_rows = evidence.row_counts[others].sum() >= _MIN_ROWS_WITHOUT_LABEL
            needs_no_label = (
                is_proven
                & (np.count_nonzero(independent_bits, axis=1) > 1)
                & (has_many_rows and index in (indices[0], indices[-1]))
            )
            # Each term of 1, 1, 2, 4, 8 is a sum too, but only twice the term before it.
            if is_labelled_sum[0] or (needs_no_label[0] and np.count_nonzero(ratios > 2.5) > 1):
                is_total[index] = True
                return
            is_unproven[index] |= (is_proven | is_labelled_sum).any() if index in labelled else needs_no_label[1:].any()

    def _compare_with_sums(self, index: int, runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return whether an entry is the total of each of some runs' `moments`, and the bits of each column."""
        row = self.values[index]
        sums, counts, nonzero_counts = runs.transpose(1, 0, 2)
        errors = np.abs(row - sums)
        row_steps = np.minimum(get_precision(row), 1)
        # Rows and totals are often rounded separately, but small counts must add up exactly.
        rounding = np.minimum(0.6 * self.steps * np.sqrt(counts) + row_steps / 2, 0.01 * np.abs(row))
        is_summed = (errors <= _add_float32_error(rounding, row)) & (counts > 0)
        # Beside its sums, a total can repeat its group's year or hold a mean.
        is_mean = np.abs(row - sums / counts) <= _add_float32_error(np.fmin(row_steps, self.steps) / 2, row)
        is_sum = (is_summed | is_mean | np.isnan(row)).all(axis=1) & is_summed.any(axis=1)
        bits = np.log2(np.abs(row) / np.maximum(self.steps, 2 * errors)).clip(0, _MAX_BITS_PER_CELL)
        return is_sum, np.where(is_summed & (nonzero_counts >= 2), bits, 0)


def _add_float32_error(tolerance: np.ndarray, values: np.ndarray) -> np.ndarray:
    return tolerance + 2e-7 * np.abs(values)

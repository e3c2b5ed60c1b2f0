"""Constant-time lookup of integer keys."""

import numpy as np

GOLDEN_RATIO_MULTIPLIER = np.uint64(
    0x9E3779B97F4A7C15
)  # its multiples are equidistributed and do not alias with periodic data
ABSENT = -1


def hash_splitmix64(counters: np.ndarray, seed: int) -> np.ndarray:
    """Return 64 random bits for each counter, by the SplitMix64 function."""
    start = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    bits = counters.astype(np.uint64) * GOLDEN_RATIO_MULTIPLIER + start
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))


def hash_key_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each pair of keys in `first` and `second`."""
    return hash_splitmix64(first, 0).view(np.int64) + second


class KeyIndex:
    """Keys in a narrow range use a direct-address table. Others use a hash table with a load factor below 0.5."""

    def __init__(self, keys: np.ndarray) -> None:
        self.min_key = int(keys.min()) if len(keys) else 0
        key_range = int(keys.max()) - self.min_key + 1 if len(keys) else 0
        self.table: np.ndarray | None = None
        if key_range <= 8 * len(keys) + 1_000 and self.min_key > np.iinfo(np.int64).min:
            self.table = np.full(key_range + 2, ABSENT, np.int32)  # both ends catch out-of-range keys
            self.table[keys - self.min_key + 1] = np.arange(len(keys))
            return
        self.bits = len(keys).bit_length() + 1
        buckets = self._compute_buckets(keys)
        self.indices = np.append(buckets.argsort(), ABSENT).astype(np.int32)
        self.keys = keys[self.indices]
        self.starts = np.append(0, np.bincount(buckets, minlength=1 << self.bits).cumsum()).astype(np.int32)

    def find_indices(self, keys: np.ndarray) -> np.ndarray:
        """Return the index of each of `keys` among the indexed keys, or ABSENT."""
        if self.table is not None:
            return self.table.take(keys - (self.min_key - 1), mode="clip")
        buckets = self._compute_buckets(keys)
        slots = self.starts.take(buckets)
        indices = self.indices.take(slots)
        pending = np.flatnonzero(self.keys.take(slots) != keys)
        indices[pending] = ABSENT
        slots = slots[pending]
        ends = self.starts.take(buckets[pending] + 1)
        while len(pending):
            has_next = slots + 1 < ends
            pending = pending[has_next]
            slots = slots[has_next] + 1
            ends = ends[has_next]
            is_match = self.keys.take(slots) == keys[pending]
            indices[pending[is_match]] = self.indices[slots[is_match]]
            pending, slots, ends = pending[~is_match], slots[~is_match], ends[~is_match]
        return indices

    def _compute_buckets(self, keys: np.ndarray) -> np.ndarray:
        bits = keys.view(np.uint64) * GOLDEN_RATIO_MULTIPLIER
        bits ^= bits >> np.uint64(32)
        return ((bits * GOLDEN_RATIO_MULTIPLIER) >> np.uint64(64 - self.bits)).view(np.int64)

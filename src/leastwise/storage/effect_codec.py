"""Encoding and decoding of fixed-effect levels and estimates."""

import zlib

import msgspec
import numpy as np
import polars as pl

from leastwise.design.effect_levels import Effect, EffectLevels
from leastwise.errors import check_consistency
from leastwise.fitting.fit import FitResult
from leastwise.results.effect_estimates import ConnectedComponents, FixedEffects
from leastwise.storage.matrices import pack_floats, unpack_floats
from leastwise.storage.schema import StoredComponents, StoredEffect, StoredModel

_MAX_LABEL_BYTES = 1_000  # average per level, in addition to a fixed allowance of 1 MB


def encode_effects(fit: FitResult) -> list[StoredEffect]:
    if fit.predictor.effects is None:
        return []
    return [
        StoredEffect(len(levels), [pack_labels(label_column) for label_column in levels.labels], pack_floats(estimates))
        for levels, estimates in zip(fit.design.spec.levels, fit.predictor.effects.estimates, strict=True)
    ]


def encode_components(fit: FitResult) -> list[StoredComponents]:
    if fit.predictor.effects is None:
        return []
    all_components = fit.predictor.effects.components
    return [
        StoredComponents(
            components.first, components.second, pack_floats(components.of_first), pack_floats(components.of_second)
        )
        for components in all_components
    ]


def decode_levels(effect: Effect, stored: StoredEffect) -> EffectLevels:
    columns = {name: unpack_labels(content, stored.levels) for name, content in zip(effect, stored.labels, strict=True)}
    return EffectLevels(pl.DataFrame(columns))


def decode_effects(model: StoredModel) -> FixedEffects | None:
    def unpack_level_values(content: bytes, effect_index: int) -> np.ndarray:
        size = model.effects[effect_index].levels
        return unpack_floats(content, size).reshape(size)

    estimates = [unpack_level_values(effect.estimates, i) for i, effect in enumerate(model.effects)]
    components = [
        ConnectedComponents(
            stored.first,
            stored.second,
            unpack_level_values(stored.of_first, stored.first).astype(int),
            unpack_level_values(stored.of_second, stored.second).astype(int),
        )
        for stored in model.sets
    ]
    null_vector = [unpack_level_values(model.slack[i], i) for i in range(len(estimates))] if model.slack else []
    return FixedEffects(estimates, components, null_vector) if estimates else None


def pack_labels(labels: pl.Series) -> bytes:
    """Compress `labels` as JSON. Integers are delta-encoded, since sorted ones have repetitive differences."""
    values = labels.to_list() if labels.dtype == pl.String else np.diff(labels.to_numpy(), prepend=0).tolist()
    return zlib.compress(msgspec.json.encode(values))


def unpack_labels(content: bytes, level_count: int) -> pl.Series:
    values = msgspec.json.decode(
        zlib.decompressobj().decompress(content, _MAX_LABEL_BYTES * (level_count + 1_000)), type=list
    )
    check_consistency(len(values) == level_count)
    if isinstance(values[0], str):
        return pl.Series(msgspec.convert(values, list[str]))
    return pl.Series(np.array(msgspec.convert(values, list[int]), np.int64).cumsum())

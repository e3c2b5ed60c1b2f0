"""The stored form of each small runtime value, so that renaming a runtime field cannot change the file format.

A record's attribute has the runtime field's name, and `field(name=...)` gives its key in the file where that differs.
A field without a counterpart raises TypeError, and a key without an attribute is refused: neither gets a default.
"""

from collections.abc import Callable
from dataclasses import fields
from typing import Any, Literal

from msgspec import Struct, field, structs

from leastwise.design.selection import RowCounts
from leastwise.design.time.periods import Period
from leastwise.design.time.timeline import Timeline
from leastwise.estimators.base import InstrumentTest
from leastwise.fitting.fit import Remark, Smearing
from leastwise.fitting.metrics import ValidationMetrics
from leastwise.results.calibration import Calibration, CalibrationGroup
from leastwise.results.loss import HuberLoss, PinballLoss, PinballScores
from leastwise.sources.batch import ColumnFormat, TrainingFormat

type StoredColumnType = Literal["number", "date", "text", "code"]


class Record(Struct, forbid_unknown_fields=True):
    """A field has a default only if a file of an earlier format can lack it."""


class StoredColumnFormat(Record):
    unit: str = ""
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    clock: Literal["h:mm", "m:ss"] | None = None
    latest_year: int | None = None
    stored_as: Literal["packed", "serial"] | None = None
    has_zone: bool = False
    missing_tokens: tuple[str, ...] = field(default=(), name="gaps")
    level_tokens: tuple[str, ...] = field(default=(), name="words")


class StoredTrainingFormat(Record):
    missing_values: tuple[str, ...]
    columns: dict[str, StoredColumnFormat]


class StoredRowCounts(Record):
    read: int
    left_out: dict[str, int]
    imputed: dict[str, int]
    zero_weights: int
    singletons: int = 0


class StoredPeriod(Record):
    unit: Literal["month", "week", "year_week", "weekday", "day", "second", "number"]
    step: float
    origin: float
    day: float


class StoredTimeline(Record):
    time: str
    kind: Literal["number", "date"]
    period: StoredPeriod | None
    panel: str | None
    panel_kind: StoredColumnType
    within: str | None
    per_year: int


class StoredRemark(Record):
    kind: Literal["reading", "update", "precision", "predictions", "disguise", "choice"]
    text: str


class StoredSmearing(Record):
    average: float
    total: float


class StoredPinballMetrics(Record):
    quantile: float
    loss: float
    below: float
    tied: float


class StoredValidationMetrics(Record):
    n: int
    rmse: float | None
    mae: float | None
    r2: float | None
    cost: float | None
    unscored: int
    method: str
    baseline_rmse: float | None = None
    dominant: str | None = None
    unseen: tuple[str, ...] = ()
    splits_clusters: bool = False
    since: float | None = None
    naive: str | None = None
    naive_rmse: float | None = None
    pinball: StoredPinballMetrics | None = None


class StoredCalibrationGroup(Record):
    fitted: float
    rows: int
    quantiles: tuple[float, ...]


class StoredCalibration(Record):
    fitted: tuple[float, ...]
    sizes: tuple[float, ...]
    groups: tuple[StoredCalibrationGroup, ...]


class StoredHuberLoss(Record):
    threshold: float = field(name="bend")


class StoredPinballLoss(Record):
    quantile: float
    size: float
    scores: StoredPinballMetrics | None


class StoredInstrumentTest(Record):
    test: Literal["first stage", "Wu-Hausman", "Sargan"]
    term: str | None
    statistic: float | None
    df_num: int
    df_den: int | None
    p: float | None
    strength: float | None


RECORD_TYPES: dict[type, type[Record]] = {
    ColumnFormat: StoredColumnFormat,
    TrainingFormat: StoredTrainingFormat,
    RowCounts: StoredRowCounts,
    Period: StoredPeriod,
    Timeline: StoredTimeline,
    Remark: StoredRemark,
    Smearing: StoredSmearing,
    PinballScores: StoredPinballMetrics,
    ValidationMetrics: StoredValidationMetrics,
    CalibrationGroup: StoredCalibrationGroup,
    Calibration: StoredCalibration,
    HuberLoss: StoredHuberLoss,
    PinballLoss: StoredPinballLoss,
    InstrumentTest: StoredInstrumentTest,
}
_RUNTIME_TYPES = {record_type: runtime_type for runtime_type, record_type in RECORD_TYPES.items()}


def encode_records(value: Any) -> Any:
    """Replace the runtime values in `value` by their records."""
    if record_type := RECORD_TYPES.get(type(value)):
        names = (runtime_field.name for runtime_field in fields(value))
        return record_type(**{name: encode_records(getattr(value, name)) for name in names})
    return _map_items(encode_records, value)


def decode_records(value: Any) -> Any:
    """Replace the records in `value` by their runtime values."""
    if isinstance(value, Record):
        return _RUNTIME_TYPES[type(value)](**decode_records(structs.asdict(value)))
    return _map_items(decode_records, value)


def _map_items(convert: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: convert(item) for key, item in value.items()}
    return tuple(map(convert, value)) if isinstance(value, tuple | list) else value

"""The current model file format. A non-finite float is stored as null."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from leastwise.covariance.covariance_spec import CovarianceType
from leastwise.design.keys import Role
from leastwise.formula.terms import MAX_COLUMNS
from leastwise.storage.records import (
    StoredCalibration,
    StoredColumnType,
    StoredHuberLoss,
    StoredInstrumentTest,
    StoredPinballLoss,
    StoredRemark,
    StoredRowCounts,
    StoredSmearing,
    StoredTimeline,
    StoredTrainingFormat,
    StoredValidationMetrics,
)

FORMAT_VERSION = 3
_Positive = Annotated[int, Meta(gt=0)]


class StoredDesign(Struct):
    response: str
    terms: list[list[str]]  # each as the texts of its factors
    intercept: bool
    kinds: dict[str, StoredColumnType]
    orders: dict[str, tuple[str, ...]]
    weights: str | None
    clusters: tuple[str, ...]
    missing: Literal["drop", "error", "impute", "typical"]
    training_format: StoredTrainingFormat = field(name="habits")
    transform_state: dict[str, tuple[float, ...]] = field(name="learnt")
    pools: dict[str, tuple[str, ...]] = {}
    sketched: tuple[str, ...] = ()
    offsets: tuple[str, ...] = ()
    frequencies: str | None = None
    groups: tuple[str, ...] = ()
    effects: tuple[tuple[str, ...], ...] = ()
    endogenous: list[list[str]] = []
    instruments: list[list[str]] = []
    timeline: StoredTimeline | None = None
    detects_time: bool = field(default=True, name="seeks_time")


class StoredRange(Struct):
    low: float | None
    high: float | None


class StoredColumn(Struct, omit_defaults=True):
    role: Role
    noise: Annotated[float, Meta(ge=0)]
    part: str = ""
    cell: dict[str, str] = {}
    shift: float = 0.0
    span: StoredRange | None = None
    slopes: dict[str, float | None] = {}


class StoredTotal(Struct):
    rows: int
    present: int
    sum: float


class StoredWithin(Struct):
    """Statistics after the within transformation, of the design columns and then the target."""

    shifts: list[float]
    noise: list[Annotated[float, Meta(ge=0)]]
    products: bytes
    products_low: bytes | None
    rank: int
    unnested_rank: int


class StoredStatistics(Struct):
    rows: _Positive
    log_weights: float
    ranges: dict[str, StoredRange]
    totals: dict[str, StoredTotal]
    columns: Annotated[list[StoredColumn], Meta(max_length=4 * MAX_COLUMNS)]
    products: bytes
    products_low: bytes | None
    within: StoredWithin | None = None


class StoredEffect(Struct):
    levels: _Positive
    labels: list[bytes]  # for each of its columns, a deflated JSON array
    estimates: bytes


class StoredComponents(Struct):
    first: int
    second: int
    of_first: bytes
    of_second: bytes


class StoredGroups(Struct):
    """Each array has a value for every group in each of its rows."""

    count: _Positive
    labels: list[bytes]
    rows: bytes
    extended: bytes
    products: bytes  # the upper triangles
    products_low: bytes | None
    shifts: bytes
    noise: bytes
    lows: bytes
    highs: bytes
    sums: bytes
    covariances: bytes | None


class StoredSolution(Struct):
    solver: str
    settings: dict[str, object]
    title: str
    coefficients: dict[str, float]
    coefficients_low: list[float]
    kept: list[bool] | None
    chosen_terms: list[list[str]] | None
    redundant: tuple[str, ...]
    unsettled: bool
    alpha: float | None
    costs: list[float]
    path: dict[str, list[bool | int | float | str | list[str] | None]]
    notes: tuple[str, ...]
    instruments: tuple[StoredInstrumentTest, ...] = ()
    lift: float | None = None
    limits: StoredRange | None = None
    huber: StoredHuberLoss | None = None
    pinball: StoredPinballLoss | None = None
    pinned: tuple[Annotated[int, Meta(ge=0)], ...] = ()


class StoredCovariance(Struct):
    name: str
    df: _Positive | None
    matrix: bytes | None
    heavy: bytes | None
    blind: bytes | None
    clusters: tuple[int, ...]
    notes: tuple[str, ...]
    scale: float | None = None


class StoredModel(Struct):
    format_version: int
    formula: str
    design: StoredDesign
    solution: StoredSolution
    errors: CovarianceType
    covariance: StoredCovariance | None
    validation: StoredValidationMetrics | None
    smearing: StoredSmearing | None
    row_counts: StoredRowCounts = field(name="tally")
    remarks: tuple[StoredRemark, ...]
    summary: StoredStatistics
    calibration: StoredCalibration | None = None
    effects: list[StoredEffect] = []
    sets: list[StoredComponents] = []
    slack: list[bytes] = []  # for each effect, if any
    groups: StoredGroups | None = None

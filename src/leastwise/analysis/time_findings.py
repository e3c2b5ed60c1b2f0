"""Findings on autocorrelation, trend and seasonality in the residuals, each with a term to add."""

from collections.abc import Iterator

from leastwise.analysis.findings import SIGNIFICANCE_LEVEL, Finding
from leastwise.analysis.series_diagnostics import TimeSeriesDiagnostics
from leastwise.design.keys import TARGET, ColumnKey
from leastwise.design.time.periods import DATE_PART_LEVELS
from leastwise.fitting.fit import FitResult
from leastwise.fitting.statistics import build_full_coefficient_table
from leastwise.formatting import format_compact_number, format_list, format_percent, quote_text
from leastwise.formula.derived import get_origin
from leastwise.formula.tree import make_column

# Minimum effect sizes.
_MIN_RSS_SHARE, _MIN_AUTOCORRELATION = 0.02, 0.15
_PERSISTENT_AUTOCORRELATION = 0.75  # above this, the residuals are close to a unit root


def check_time_series(fit: FitResult, diagnostics: TimeSeriesDiagnostics) -> Iterator[Finding]:
    shares = {
        name: test.size
        for name, test in diagnostics.tests.items()
        if test.p * len(diagnostics.tests) < 2 * SIGNIFICANCE_LEVEL
    }
    sizes = {name: size for name, size in shares.items() if size > _MIN_RSS_SHARE}
    time = make_column(diagnostics.timeline.time).text
    name = quote_text(diagnostics.timeline.time)
    terms = {part: f"{part}({time})" for part in DATE_PART_LEVELS}
    if diagnostics.timeline.within:
        terms["season"] = f"C({make_column(diagnostics.timeline.within).text})"
    elif diagnostics.timeline.kind == "number" and (period := diagnostics.timeline.period) and period.cycles:
        terms["season"] = f"lag({fit.design.spec.response.text}, {period.cycles['year']})"
    for part, term in terms.items():
        if part in sizes:
            yield Finding(
                "season left out",
                seen=(
                    f"The misses go with the {part} of {name}, which accounts for {format_percent(sizes[part])} of "
                    "them."
                ),
                matters="Predictions are too high in some seasons and too low in others.",
                advice=f"Add {term}.",
                severity=sizes[part] / _MIN_RSS_SHARE,
                terms=(term,),
            )
    if not diagnostics.is_series:
        if size := max(sizes.get("trend", 0), sizes.get("stretches", 0)):
            remedy = (
                f"Add {time} as a term"
                if "trend" in sizes
                else f"Add {time} and its square, or year({time}) as a category"
            )
            validation_advice = "" if fit.design.spec.timeline else f", and validate on later rows with --time {time}"
            yield Finding(
                "drift",
                seen=f"The misses drift with {name}, which accounts for {format_percent(size)} of them.",
                matters="Later rows may be missed by more than shuffled held-out rows suggest.",
                advice=f"{remedy}{validation_advice}.",
                severity=size / _MIN_RSS_SHARE,
                terms=(time,),
            )
        return
    spurious = list(_check_spurious_regression(fit, diagnostics, "trend" in sizes))
    yield from spurious
    if "trend" in sizes and not spurious:
        yield Finding(
            "trend left out",
            seen=f"The misses rise or fall steadily with {name}.",
            matters="Forecasts will be further off with every period.",
            advice=f"Add {time} as a term.",
            severity=sizes["trend"] / _MIN_RSS_SHARE,
            terms=(time,),
        )
    if "lag" in shares and diagnostics.breusch_godfrey and abs(diagnostics.breusch_godfrey.size) > _MIN_AUTOCORRELATION:
        yield _build_autocorrelation_finding(fit, diagnostics, diagnostics.breusch_godfrey.size)


def _list_target_lags(fit: FitResult) -> list[int]:
    spec = fit.design.spec
    target = get_origin(spec.column(spec.response.columns[0])).column
    origins = (get_origin(spec.column(name)) for name in spec.predictors)
    return [origin.lag for origin in origins if origin.column == target]


def _build_autocorrelation_finding(fit: FitResult, diagnostics: TimeSeriesDiagnostics, correlation: float) -> Finding:
    lags = _list_target_lags(fit)
    response = fit.design.spec.response.text
    lag = min(set(range(1, len(lags) + 2)) - set(lags))
    term = f"lag({response})" if lag == 1 else f"lag({response}, {lag})"
    matters = "Each miss foretells the next, which forecasts could use."
    advice = f"Add {term}."
    severity = 1.0
    if lags:
        matters = "Beside a lag of the target, that biases the estimates."
    elif fit.inference and not fit.covariance_type.allows_correlation:
        errors = f"--cluster {diagnostics.timeline.panel}" if diagnostics.timeline.panel else "--se newey-west"
        matters = "Standard errors assume none, so they may mislead."
        advice = f"Add {term}, or use {errors}."
        severity = 1 / _MIN_AUTOCORRELATION
    return Finding(
        "autocorrelation",
        seen=(
            "The misses of one period and the next have a correlation of "
            f"{format_compact_number(correlation, 2)} (Breusch-Godfrey)."
        ),
        matters=matters,
        advice=advice,
        severity=abs(correlation) * severity,
        terms=(term,),
    )


def _check_spurious_regression(
    fit: FitResult, diagnostics: TimeSeriesDiagnostics, lacks_trend: bool
) -> Iterator[Finding]:
    """Nonstationary series correlate spuriously. If they were cointegrated, the residuals would be stationary."""
    spec, breusch_godfrey = fit.design.spec, diagnostics.breusch_godfrey
    is_persistent = (
        breusch_godfrey is not None
        and breusch_godfrey.size > _PERSISTENT_AUTOCORRELATION
        and breusch_godfrey.p < SIGNIFICANCE_LEVEL
    )
    if TARGET not in diagnostics.nonstationary or _list_target_lags(fit) or not (lacks_trend or is_persistent):
        return
    p_values = dict(zip(fit.design.keys, build_full_coefficient_table(fit, 0.95)["p"].fill_null(0), strict=False))
    terms = [
        spec.parts[component]
        for component in diagnostics.nonstationary
        if component != TARGET and p_values[ColumnKey(component)] < 0.05
    ]
    time_columns = {
        name for name in spec.predictors if get_origin(spec.column(name)).column == diagnostics.timeline.time
    }
    names = [term.text for term in terms if not time_columns.issuperset(term.columns)]
    if not names:
        return
    differenced_formula = f"diff({spec.response.text}) ~ {' + '.join(f'diff({name})' for name in names[:3])}"
    trend = f", or add {make_column(diagnostics.timeline.time).text} as a term" if lacks_trend else ""
    yield Finding(
        "trend on trend",
        seen=f"{spec.response.label} and {format_list(names)} each trend or wander over time, and so do the misses.",
        matters="Any two such series fit each other well, so the R² and p-values are no sign of a link.",
        advice=f"Fit the changes, as in {differenced_formula}{trend}.",
        severity=100,
        terms=tuple(names),
    )

"""The pipeline that selects a formula for a target column and fits it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from leastwise.analysis.exploration import TrainingRowFilter
from leastwise.analysis.targets import choose_formula, parse_target
from leastwise.api.recipe import FitRequest
from leastwise.auto.hint import suggest_auto_model
from leastwise.auto.modelling import build_date_part_terms, fit_auto_model
from leastwise.design.time.series_reader import wrap_series_reader
from leastwise.fitting.bounds import describe_bound_violations
from leastwise.fitting.calibrating import add_loo_calibration
from leastwise.fitting.fit import FitResult
from leastwise.fitting.smearing import add_smearing_estimate
from leastwise.fitting.training import build_training_row_filter, train_model
from leastwise.formula.terms import format_formula
from leastwise.sources.reader import Reader


def fit_target(request: FitRequest, target: str, exclude: Sequence[str], reader: Reader) -> FitResult:
    response = parse_target(reader.header, target)
    trainer = None
    if request.settings.holdout is not None:  # held-out rows must not influence column selection
        null_spec = replace(request, missing="drop", by=()).bind_formula(f"{response.text} ~ 1", reader)
        null_spec = request.attach_timeline(null_spec, reader).spec
        reader = wrap_series_reader(reader, null_spec)
        trainer = TrainingRowFilter(
            null_spec.column_types, partial(build_training_row_filter, null_spec, reader, request.settings)
        )
    choice = choose_formula(reader, response, (*exclude, *request.reserved_columns), trainer, shrinks=request.auto)

    spec = request.bind_formula(choice.formula, reader)
    if request.auto and (parts := build_date_part_terms(spec)):
        spec = request.bind_formula(format_formula(spec.response, (*spec.terms, *parts), intercept=True), reader)
    spec, time_notes, _ = request.attach_timeline(spec, reader)

    if request.auto:
        fit = fit_auto_model(spec, reader, request.settings)
        series = wrap_series_reader(reader, fit.design.spec)
    else:
        series = wrap_series_reader(reader, spec)
        fit = train_model(spec, series, request.settings)
    fit = replace(fit, remarks=(*fit.remarks, *choice.remarks)).add_remarks("reading", time_notes)
    if not request.auto and not request.by:
        crossings = describe_bound_violations(fit.predictor, fit.build_training_dataset(series))
        fit = fit.add_remarks("predictions", [*crossings, *suggest_auto_model(fit, choice.sample)])
    fit = add_smearing_estimate(fit, series)
    return fit if request.auto else add_loo_calibration(fit, series)

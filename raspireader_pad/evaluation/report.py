"""Render an evaluation as a self-contained HTML page, which contains no fingerprint image.

Plots use SVG coordinates: a square from 0 to 100, with y increasing downwards.
"""

from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from numpy.typing import ArrayLike

from raspireader_pad.evaluation import formatting
from raspireader_pad.evaluation.metrics import FloatArray, det_curve
from raspireader_pad.evaluation.results import Evaluation
from raspireader_pad.evaluation.trials import Trial, build_spoof_mask, collect_scores, orient_scores

# A DET plot has normal-deviate axes. Rates outside their range, including 0 and 1, are clamped to the edge.
_DET_AXIS_RATES = np.array([NormalDist().cdf(deviate) for deviate in np.linspace(-3.5, 2.5, 601)])
_DET_TICK_RATES = (0.001, 0.01, 0.05, 0.2, 0.5, 0.8, 0.95)
_HISTOGRAM_BIN_COUNT = 40
_HISTOGRAM_Y_LIMITS = (0.04, 0.08, 0.12, 0.2, 0.4, 0.6, 0.8, 1.0)
_HISTOGRAM_TICK_FRACTIONS = (0, 0.25, 0.5, 0.75, 1)


class _Tick(NamedTuple):
    position: float  # measured from the origin of the axis
    label: str


class _ScoreHistograms(NamedTuple):
    live_polyline: str
    spoof_polyline: str
    threshold_position: float | None
    x_ticks: list[_Tick]
    y_ticks: list[_Tick]


def render_report(evaluation: Evaluation, trials: Sequence[Trial]) -> bytes:
    scores, is_spoof = collect_scores(trials), build_spoof_mask(trials)
    oriented_scores = orient_scores(scores, evaluation.higher_means)
    scores_by_member = {member.name: collect_scores(trials, member.name) for member in evaluation.members}
    environment = Environment(
        loader=PackageLoader("raspireader_pad.evaluation"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    html = environment.get_template("report.html").render(
        evaluation=evaluation,
        formatting=formatting,
        project_det_point=project_det_point,
        det_ticks=[_Tick(float(_project_rates(rate)), f"{100 * rate:g}") for rate in _DET_TICK_RATES],
        det_polyline=build_det_polyline(oriented_scores[~is_spoof], oriented_scores[is_spoof]),
        member_det_polylines={
            name: build_det_polyline(member_scores[~is_spoof], member_scores[is_spoof])
            for name, member_scores in scores_by_member.items()
        },
        histograms=_build_histograms(scores[~is_spoof], scores[is_spoof], evaluation.threshold),
    )
    # File names may contain surrogate escapes.
    return html.encode(errors="backslashreplace")


def project_det_point(apcer: float, bpcer: float) -> tuple[float, float]:
    """Return the SVG coordinates of an operating point on the DET plot."""
    return float(_project_rates(apcer)), float(100 - _project_rates(bpcer))


def build_det_polyline(live_scores: FloatArray, spoof_scores: FloatArray) -> str:
    """Return the SVG `points` attribute of the DET curve; empty if a class is empty."""
    curve = det_curve(live_scores, spoof_scores)
    return "" if curve is None else _format_polyline(_project_rates(curve.apcer), _project_rates(curve.bpcer))


def _build_histograms(
    live_scores: FloatArray, spoof_scores: FloatArray, threshold: float | None
) -> _ScoreHistograms:
    """Normalise each histogram by the size of its class, including unjudged presentations."""
    class_scores = live_scores, spoof_scores
    finite_scores = [scores[np.isfinite(scores)] for scores in class_scores]
    x_values = np.concatenate([*finite_scores, [] if threshold is None else [threshold]])
    x_min, x_max = (float(x_values.min()), float(x_values.max())) if x_values.size else (0.0, 1.0)
    if x_min == x_max or 0 <= x_min <= x_max <= 1:
        x_min, x_max = min(x_min, 0.0), max(x_max, 1.0)

    def project_scores(scores: ArrayLike) -> FloatArray:
        # Divide first, because x_max - x_min may overflow for another detector's scores.
        scale = max(-x_min, x_max)
        return (np.asarray(scores) / scale - x_min / scale) / (x_max / scale - x_min / scale) * 100

    bin_edges = np.linspace(0, 100, _HISTOGRAM_BIN_COUNT + 1)
    histograms = [
        np.histogram(project_scores(scores), bin_edges)[0] / max(all_scores.size, 1)
        for scores, all_scores in zip(finite_scores, class_scores, strict=True)
    ]
    y_max = next(limit for limit in _HISTOGRAM_Y_LIMITS if limit >= np.max(histograms))
    live_polyline, spoof_polyline = (
        _format_polyline(np.repeat(bin_edges, 2), np.pad(np.repeat(100 * histogram / y_max, 2), 1))
        for histogram in histograms
    )
    return _ScoreHistograms(
        live_polyline,
        spoof_polyline,
        None if threshold is None else float(project_scores(threshold)),
        [
            _Tick(100 * fraction, f"{x_min * (1 - fraction) + x_max * fraction:.4g}")
            for fraction in _HISTOGRAM_TICK_FRACTIONS
        ],
        [_Tick(100 * fraction, f"{100 * y_max * fraction:g}") for fraction in _HISTOGRAM_TICK_FRACTIONS],
    )


def _project_rates(rates: ArrayLike) -> FloatArray:
    """Return the positions of `rates` on a DET axis."""
    positions = np.linspace(0, 100, _DET_AXIS_RATES.size)
    return np.round(np.interp(np.asarray(rates, np.float64), _DET_AXIS_RATES, positions), 1)


def _format_polyline(x_positions: FloatArray, y_positions: FloatArray) -> str:
    """Merge points that are equal after rounding, so that the page size is bounded."""
    points = np.round(np.column_stack([x_positions, 100 - y_positions]), 1)
    is_distinct = np.append(True, np.diff(points, axis=0).any(axis=1))
    return " ".join(f"{x:g},{y:g}" for x, y in points[is_distinct])

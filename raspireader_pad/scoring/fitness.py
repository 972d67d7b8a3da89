"""The gate on a model's error rates: the daemon enforces it, and the reports state its result."""

from collections.abc import Sequence
from typing import NamedTuple

from raspireader_pad.scoring.manifest import UNSPECIFIED_MATERIAL, ErrorRate, Manifest
from raspireader_pad.verdict import DEFAULT_LEVEL, Level

MAX_APCER = 0.15
_MAX_BPCER = 0.5
_MAX_LISTED_MATERIALS = 3


class Fitness(NamedTuple):
    """`is_fit` is the gate's result, and `summary` states it with the error rates and their bounds."""

    is_fit: bool
    summary: str


def is_apcer_acceptable(apcer: ErrorRate | None) -> bool:
    """Return whether `apcer`, which is that of the worst material, is measured and within the limit."""
    return apcer is not None and apcer.value <= MAX_APCER


def assess_model_fitness(manifest: Manifest, level: Level = DEFAULT_LEVEL) -> Fitness:
    """Apply the gate to the held-out error rates that `manifest` stores for `level`."""
    point = manifest.get_operating_point(level)
    return assess_fitness(point.apcer, point.bpcer, point.worst_materials, simulated=manifest.simulated)


def assess_fitness(
    apcer: ErrorRate | None,
    bpcer: ErrorRate | None,
    worst_materials: Sequence[str],
    *,
    simulated: bool,
    other_defect: str | None = None,
) -> Fitness:
    """Apply the gate to `apcer`, the rate of `worst_materials`, which has several names after a tie.

    `other_defect` is a reason why the model is unfit regardless of these rates.
    """
    limit = f"the limit of {MAX_APCER:.0%}"
    if apcer is None:
        spoof_text = "the fraction of spoofs that it accepts is unmeasured"
    else:
        comparison = "within" if is_apcer_acceptable(apcer) else "above"
        spoofs = _describe_spoofs(apcer, worst_materials)
        spoof_text = f"it accepts {_format_rate(apcer, spoofs)}, {comparison} {limit}"
    if bpcer is None:
        live_text = "The fraction of live fingers that it rejects is unmeasured."
    else:
        live_text = f"It rejects {_format_rate(bpcer, 'live fingers')}."
    defect = "the figures come from simulated fingers" if simulated else other_defect
    # Rejecting everything, as with input of the wrong kind, also gives an APCER of 0.
    if not defect and bpcer and bpcer.value > _MAX_BPCER:
        defect = "it rejects most live fingers"
    if defect:
        return Fitness(
            False, f"Not fit for a door: {defect}. {spoof_text[0].upper()}{spoof_text[1:]}. {live_text}"
        )
    if apcer is None or not is_apcer_acceptable(apcer):
        return Fitness(False, f"Not fit for a door: {spoof_text}. {live_text}")
    advice = f" The upper bound for spoofs exceeds {limit}, so test more people." * (apcer.high > MAX_APCER)
    return Fitness(True, f"Fit for a door: {spoof_text}. {live_text}{advice}")


def format_materials(names: Sequence[str]) -> str:
    """Join `names` with commas, and abbreviate a long list."""
    if len(names) <= _MAX_LISTED_MATERIALS:
        return ", ".join(names)
    listed_count = _MAX_LISTED_MATERIALS - 1
    return f"{', '.join(names[:listed_count])} and {len(names) - listed_count} more"


def _describe_spoofs(apcer: ErrorRate, worst_materials: Sequence[str]) -> str:
    if not apcer.errors or list(worst_materials) in ([], [UNSPECIFIED_MATERIAL]):
        return "spoofs"
    if len(worst_materials) == 1:
        return f"spoofs of the worst material, {worst_materials[0]}"
    return f"spoofs of each of the worst materials, {format_materials(worst_materials)}"


def _format_rate(rate: ErrorRate, noun: str) -> str:
    return f"{rate.value:.1%} of {noun} (95% bounds {rate.low:.1%} to {rate.high:.1%})"

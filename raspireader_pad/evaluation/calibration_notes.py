"""The notes that a calibration stores in a model's manifest."""

from collections.abc import Mapping

from raspireader_pad.evaluation.anchoring import Correction
from raspireader_pad.evaluation.formatting import format_target_rate
from raspireader_pad.scoring.error_rates import compute_required_trials
from raspireader_pad.scoring.manifest import ErrorComparison, Manifest

_COMPARISON_LABELS = {
    "sample_live": "live presentations of the sample",
    "sample_spoofs": "spoofs of the sample",
    "stored_spoofs": "stored spoofs",
}


def describe_comparison(comparison: Mapping[str, ErrorComparison]) -> list[str]:
    return [
        f"Of the same {errors.count} {_COMPARISON_LABELS[name]}, {errors.errors_before} were "
        f"{'rejected' if name == 'sample_live' else 'accepted'} before, and {errors.errors_after} after."
        for name, errors in comparison.items()
    ]


def describe_correction(correction: Correction, max_typical_size: float) -> str:
    observed = (
        f"Live scores differ from the stored ones by {correction.observed_size:.1f} standard deviations"
    )
    if correction.applied_size:
        return f"{observed}, and were corrected by {correction.applied_size:.1f}."
    note = f"{observed}, which the choice of fingers explains, so they were not corrected."
    if correction.observed_size > max_typical_size:
        note += " To accept more fingers like these, add them to the training data and train again."
    return note


def describe_limitations(manifest: Manifest) -> list[str]:
    notes = []
    if bpcer := manifest.bpcer:
        notes.append(f"BPCER is at most {bpcer.high:.1%}, at 95% confidence.")
        if bpcer.high > (target := manifest.target_bpcer):
            notes[-1] += (
                f" The data cannot confirm the target BPCER of {format_target_rate(target)}: that requires "
                f"about {compute_required_trials(target)} subjects with none rejected."
            )
    if manifest.apcer is None:
        notes.append("APCER is unmeasured. Add spoofs captured on this reader.")
    else:
        notes.append(
            f"APCER is at most {manifest.apcer.high:.1%} for the tested materials, and unknown for others."
        )
    if manifest.simulated:
        notes.append("The data or the model is simulated, so these error rates do not apply to real fingers.")
    return notes

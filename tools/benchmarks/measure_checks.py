"""Measure the rejection rates and CPU time of the image quality checks.

Usage: measure_checks.py [DIRECTORY...]

Each DIRECTORY holds 500 ppi prints; simulated presentations are always measured as well.
Each set is also measured with motion blur, and with half of the print erased.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

import cv2
from support.degradations import add_motion_blur, erase_half

from raspireader_pad.datasets.images import read_image
from raspireader_pad.errors import UnscorableError
from raspireader_pad.imaging.preprocessing import PreprocessedPresentation, preprocess_presentation
from raspireader_pad.imaging.quality import ContactValidator
from raspireader_pad.imaging.specs import ViewSpec
from raspireader_pad.imaging.transforms import get_image_size
from raspireader_pad.presentation import Image, Meta, Presentation
from raspireader_pad.profile import reference_profile
from raspireader_pad.simulation import MATERIALS, simulate

MAX_DEGRADED_COUNT = 100
TIMING_RUN_COUNT = 200


def preprocess_without_model(presentation: Presentation) -> PreprocessedPresentation:
    """Preprocess `presentation` with input specs derived from its own views."""
    inputs = {
        view: ViewSpec(
            colour=image.ndim == 3,
            ppi=presentation.meta.ppi or 500,
            min_size=get_image_size(image),
            max_size=get_image_size(image),
        )
        for view, image in presentation.views.items()
    }
    return preprocess_presentation(presentation, inputs, presentation.meta.profile)


def print_outcomes(name: str, presentations: Iterable[Presentation]) -> None:
    outcome_counts: Counter[str] = Counter()
    for presentation in presentations:
        try:
            preprocess_without_model(presentation)
            outcome_counts["accepted"] += 1
        except UnscorableError as error:
            outcome_counts[error.reason.value] += 1
    print(f"{name}: {outcome_counts.total()}, {dict(outcome_counts)}")


def print_degraded_outcomes(name: str, presentations: list[Presentation]) -> None:
    def apply_degradation(degrade: Callable[..., Image], *arguments: int) -> Iterable[Presentation]:
        """Degrade each contact view. The presentation's index sets the angle of the degradation."""
        for index, presentation in enumerate(presentations[:MAX_DEGRADED_COUNT]):
            view = max(presentation.views)  # "ftir" or "processed", which sort after "direct"
            degraded_image = degrade(presentation.views[view], *arguments, index)
            yield replace(presentation, views=presentation.views | {view: degraded_image})

    print_outcomes(name, presentations)
    for length_px in 10, 20, 40:
        print_outcomes(f"  smeared {length_px} px", apply_degradation(add_motion_blur, length_px))
    print_outcomes("  half hidden", apply_degradation(erase_half))


def measure_validation_ms(presentation: Presentation) -> float:
    preprocessed = preprocess_without_model(presentation)
    start_time = time.process_time()
    for _ in range(TIMING_RUN_COUNT):
        validator = ContactValidator(preprocessed.processed_image, preprocessed.contact_mask)
        validator.validate_illumination(preprocessed.rectified_views["ftir"])
        validator.validate_shape()
        validator.validate_sharpness()
        validator.validate_direct_view(preprocessed.rectified_views["direct"], registered=True)
    return (time.process_time() - start_time) * 1000 / TIMING_RUN_COUNT


def main() -> None:
    cv2.setNumThreads(1)
    for directory in map(Path, sys.argv[1:]):
        presentations = []
        for path in sorted(path for path in directory.rglob("*") if path.suffix in {".png", ".tif"}):
            try:
                presentations.append(Presentation({"processed": read_image(path)}, Meta(ppi=500)))
            except UnscorableError as error:
                print(error, file=sys.stderr)
        print_degraded_outcomes(str(directory), presentations)
    profile = reference_profile(500)
    live = [simulate(60, subject=index // 5, impression=index % 5, profile=profile) for index in range(300)]
    print_degraded_outcomes("simulated live", live)
    mismatched = (
        replace(presentation, views=presentation.views | {"direct": live[index - 5].views["direct"]})
        for index, presentation in enumerate(live)
    )
    print_outcomes("  with another finger's direct view", mismatched)
    spoofs = (
        simulate(60, subject=subject, impression=impression, material=material, profile=profile)
        for subject in range(10)
        for impression, material in enumerate(MATERIALS)
    )
    print_outcomes("simulated spoofs", spoofs)
    print(f"CPU time at full size: {measure_validation_ms(simulate(60, subject=0)):.2f} ms")


if __name__ == "__main__":
    main()

"""Compare `find_minutiae` with NIST's MINDTCT, on the 500 ppi processed views in a directory.

Prints labelled as spoofs are excluded. Needs the `dev` extra.
"""

import argparse
import sys
from pathlib import Path

import cv2
import nbis  # type: ignore[import-untyped]
import numpy as np
from numpy.typing import NDArray

from raspireader_pad.datasets.finding import find_samples
from raspireader_pad.errors import DataError, PadError, UnscorableError
from raspireader_pad.imaging.minutiae import find_minutiae
from raspireader_pad.imaging.segmentation import segment_contact
from raspireader_pad.presentation import Image
from raspireader_pad.progress import track_progress

FloatArray = NDArray[np.float32]
BoolArray = NDArray[np.bool_]

# MINDTCT reaches this reliability only in the best of its five grades of image quality.
MIN_RELIABILITY = 0.5
MAX_DISTANCE_PX = 12


def run_mindtct(processed: Image) -> tuple[FloatArray, FloatArray]:
    """Return MINDTCT's minutiae as (x, y), and the reliability of each."""
    settings = nbis.NbisExtractorSettings(
        min_quality=0.0, get_center=False, check_fingerprint=False, compute_nfiq2=False, ppi=None
    )
    minutiae = nbis.new_nbis_extractor(settings).extract_minutiae(
        cv2.imencode(".png", processed)[1].tobytes()
    )
    table = np.array(
        [(point.x(), point.y(), point.reliability()) for point in minutiae.get()], np.float32
    ).reshape(-1, 3)
    return table[:, :2], table[:, 2]


def match_minutiae(
    detected: FloatArray, reference: FloatArray, reliability: FloatArray
) -> tuple[BoolArray, BoolArray]:
    """Return masks of the reliable `reference` points that are matched, and of the `detected` points."""
    is_match = np.linalg.norm(detected[:, None] - reference, axis=2) <= MAX_DISTANCE_PX
    return is_match.any(axis=0)[reliability >= MIN_RELIABILITY], is_match.any(axis=1)


def compare_extractors(directory: Path) -> None:
    samples = [sample for sample in find_samples(directory) if sample.meta.label != "spoof"]
    results, simulated_count = [], 0
    for sample in track_progress(samples, "Comparing", len(samples)):
        try:
            image = sample.load().views.get("processed")
        except UnscorableError as error:
            print(f"Skipped: {error}", file=sys.stderr)
            continue
        if image is not None:
            grey = image if image.ndim == 2 else np.asarray(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), np.uint8)
            results.append(match_minutiae(find_minutiae(grey, segment_contact(grey)), *run_mindtct(grey)))
            simulated_count += sample.meta.simulated
    if not results:
        raise DataError(f"{directory} holds no processed view of a live finger")
    is_recalled, is_confirmed = map(np.concatenate, zip(*results, strict=True))
    print(f"{len(results)} of {len(samples)} prints compared, {simulated_count} marked as simulated")
    print(f"Matching within {MAX_DISTANCE_PX} px")
    print(f"{format_fraction(is_recalled)} MINDTCT minutiae of reliability >= {MIN_RELIABILITY} are detected")
    print(f"{format_fraction(is_confirmed)} detected minutiae match one of MINDTCT's")


def format_fraction(mask: BoolArray) -> str:
    return f"{mask.mean():.1%} of {len(mask)}" if len(mask) else "0 of 0"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    try:
        compare_extractors(parser.parse_args().directory)
    except PadError as error:
        sys.exit(str(error))

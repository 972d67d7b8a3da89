"""Compare `image.quality` with NFIQ 2, on 500 ppi image files of one sensor. Needs the `dev` extra."""

import argparse
import statistics
import time
from pathlib import Path

import cv2
import nbis  # type: ignore[import-untyped]
import numpy as np

from raspireader_pad.imaging.ridge_clarity import compute_print_quality
from raspireader_pad.imaging.transforms import encode_png


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", type=Path, nargs="+")
    paths = parser.parse_args().paths
    cv2.setNumThreads(1)
    extractor = nbis.new_nbis_extractor(
        nbis.NbisExtractorSettings(
            min_quality=0, get_center=False, check_fingerprint=False, compute_nfiq2=True, ppi=500
        )
    )
    rows = []
    for path in paths:
        try:
            image = np.asarray(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE), np.uint8)
            nfiq2_score = extractor.extract_minutiae(encode_png(image)).quality().score
        except (TypeError, nbis.NbisError) as error:
            print(f"skipped {path}: {error!r}")
            continue
        start_time = time.thread_time()
        rows.append((compute_print_quality(image), nfiq2_score, 1000 * (time.thread_time() - start_time)))
    qualities, nfiq2_scores, durations_ms = zip(*rows, strict=True)
    correlation = statistics.correlation(qualities, nfiq2_scores, method="ranked")
    deciles = statistics.quantiles(qualities, n=10)
    print(
        f"{len(rows)} prints: rank correlation {correlation:.2f}, {statistics.median(durations_ms):.1f} ms;"
        f" quality percentiles 10, 50, 90: {deciles[0]:.0f}, {deciles[4]:.0f}, {deciles[8]:.0f}"
    )


if __name__ == "__main__":
    main()

"""Check the clip descriptors and the SVM on real dynamic texture: spoken letters, by unseen speakers.

Usage: classify_lips.py DIRECTORY DESCRIPTOR...

DIRECTORY holds MATLAB files named like A1_Speaker-lips.mat, each with `vid` (pixels by frames) and `siz`.
Half of the speakers train one SVM for each letter and the others are tested; then the halves swap.
"""

import sys
from pathlib import Path

import numpy as np
from scipy.io import loadmat  # type: ignore[import-untyped]

from raspireader_pad.descriptors import describe
from raspireader_pad.presentation import Image
from raspireader_pad.progress import track_progress
from raspireader_pad.training.press import fit_svm


def read_clip(path: Path) -> Image:
    content = loadmat(path)
    return content["vid"].reshape(content["siz"][0].astype(int), order="F").transpose(2, 0, 1)


def main(directory: str, *descriptor_names: str) -> None:
    paths = sorted(Path(directory).glob("*-lips.mat"))
    clips = [read_clip(path) for path in paths]
    letters, labels = np.unique([path.name[0] for path in paths], return_inverse=True)
    _, speaker_indices = np.unique([path.stem.partition("_")[2] for path in paths], return_inverse=True)
    is_first_half = speaker_indices % 2 == 0
    print(f"{len(paths)} clips of {len(letters)} letters; chance is {1 / len(letters):.1%}")
    for name in descriptor_names:
        features = np.array(
            [describe(clip, name).ravel() for clip in track_progress(clips, name, len(clips))]
        )
        features = features[:, features.any(axis=0)]
        predictions = np.zeros_like(labels)
        for is_test in (is_first_half, ~is_first_half):
            svms = (
                fit_svm(features[~is_test], labels[~is_test] == letter_index)
                for letter_index in range(len(letters))
            )
            predictions[is_test] = np.argmax(
                [svm.compute_decision(features[is_test]) for svm in svms], axis=0
            )
        print(f"{name}: {np.mean(predictions == labels):.1%} correct", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])

"""The press member: clip preprocessing, descriptor features and the SVM that scores them."""

import hashlib
import io
import math
import zipfile
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from raspireader_pad.descriptors import DESCRIPTORS, describe
from raspireader_pad.errors import UnscorableError
from raspireader_pad.imaging.press import PreprocessedPress, preprocess_press
from raspireader_pad.presentation import Image, Presentation
from raspireader_pad.profile import is_same_resolution
from raspireader_pad.scoring.fusion import FloatArray
from raspireader_pad.scoring.manifest import PressMember
from raspireader_pad.verdict import Reason

_TEST_CLIP_SHAPE = (12, 32, 32)
_MAX_UNCOMPRESSED_BYTES = 512 << 20
# The stored format of `press.npz`: the key of each PolynomialSvm attribute.
_NPZ_KEYS = {
    "mean": "mean",
    "scale": "scale",
    "support_vectors": "supports",
    "coefficients": "coefficients",
    "intercept": "intercept",
    "basis": "basis",
}


@dataclass(frozen=True, eq=False, repr=False)
class PolynomialSvm:
    """A support vector machine with the kernel (1 + x·y / n)². Higher decision values indicate a spoof.

    If it was fitted without spoofs, it has no support vectors, and its decision value is the log mean
    squared distance from the live mean.
    """

    mean: FloatArray
    scale: FloatArray
    support_vectors: NDArray[np.float32]  # one per row
    coefficients: FloatArray
    intercept: FloatArray
    basis: FloatArray  # the descriptor's, or empty; stored because a sign flip would change every code

    def compute_decision(self, features: FloatArray) -> FloatArray:
        """Return the decision values. The last axis of `features` indexes features."""
        standardized = standardize_features(features, self.mean, self.scale)
        if not len(self.support_vectors):
            return np.log(np.mean(standardized**2, axis=-1) + 1e-9)
        kernel = (1 + standardized @ self.support_vectors.T / len(self.mean)) ** 2
        return kernel @ self.coefficients + self.intercept

    def encode(self) -> bytes:
        """Return the content of `press.npz`."""
        buffer = io.BytesIO()
        np.savez(buffer, **{key: getattr(self, attribute) for attribute, key in _NPZ_KEYS.items()})
        return buffer.getvalue()

    @classmethod
    def decode(cls, content: bytes) -> Self:
        """Parse the content of `press.npz`."""
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
        if size > _MAX_UNCOMPRESSED_BYTES:
            raise ValueError(
                f"uncompressed size {size:,} bytes exceeds the limit of {_MAX_UNCOMPRESSED_BYTES >> 20} MB"
            )
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            return cls(**{attribute: arrays[key] for attribute, key in _NPZ_KEYS.items()})


def standardize_features(features: FloatArray, mean: FloatArray, scale: FloatArray) -> FloatArray:
    """Standardize the square roots of `features`; the root equalizes the variance of histogram bins."""
    return (np.sqrt(np.maximum(features, 0)) - mean) / scale


def preprocess_clip(
    presentation: Presentation, member: PressMember, still_image: Image | None
) -> PreprocessedPress:
    """Raise `UnscorableError` if `member` cannot score the clip. Failed checks are returned, not raised."""
    ppi = presentation.meta.ppi
    if presentation.press is None:
        raise UnscorableError(
            Reason.WRONG_INPUT, "the model requires a press clip, and the presentation has none"
        )
    if member.ppi and ppi and not is_same_resolution(ppi, member.ppi):
        raise UnscorableError(
            Reason.WRONG_INPUT,
            f"the press clip is at {ppi:g} ppi, and the model was made for {member.ppi:g} ppi",
        )
    min_run_length = DESCRIPTORS[member.descriptor].min_frame_count
    return preprocess_press(presentation.press, member.clip_spec, min_run_length, still_image)


def compute_press_features(runs: list[Image], descriptor: str, basis: FloatArray) -> FloatArray:
    """Return the mean descriptor of the frame runs, each weighted by its number of temporal windows."""
    run_features = [describe(run, descriptor, basis if basis.size else None).ravel() for run in runs]
    window_counts = [len(run) - DESCRIPTORS[descriptor].min_frame_count + 1 for run in runs]
    return np.average(run_features, axis=0, weights=window_counts)


def compute_press_raw_score(svm: PolynomialSvm, descriptor: str, runs: list[Image]) -> float:
    return float(svm.compute_decision(compute_press_features(runs, descriptor, svm.basis)))


def compute_press_test_score(svm: PolynomialSvm, descriptor: str) -> float:
    """Return the raw score of the test vector: deterministic noise, identical on every machine."""
    noise = hashlib.shake_128(b"raspireader-pad").digest(math.prod(_TEST_CLIP_SHAPE))
    clip = np.frombuffer(noise, np.uint8).reshape(_TEST_CLIP_SHAPE)
    return compute_press_raw_score(svm, descriptor, [clip])

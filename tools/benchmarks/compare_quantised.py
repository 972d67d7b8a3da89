"""Compare a model with a copy whose networks use 8-bit convolutions: time on this machine, and accuracy.

Usage: compare_quantised.py MODEL CALIBRATION_DATA TEST_DATA

It needs `onnx`, but not PyTorch, so it also runs on a Pi.
"""

import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from raspireader_pad import Detector
from raspireader_pad.datasets.finding import find_labelled_samples
from raspireader_pad.evaluation.metrics import teer
from raspireader_pad.presentation import Image
from raspireader_pad.scoring.detector import MemberNetwork

CALIBRATION_COUNT = 24
MAX_TEST_COUNT = 400
NETWORK_PREFIXES = ("backbone", "patches", "mobilenet")


class CropReader(CalibrationDataReader):
    def __init__(self, batches: Sequence[Image]) -> None:
        self._inputs = ({"crops": crops} for crops in batches)

    def get_next(self) -> dict[str, Image] | None:
        return next(self._inputs, None)


def quantise_graph(graph: bytes, batches: Sequence[Image]) -> bytes:
    with tempfile.TemporaryDirectory() as directory:
        source, output = Path(directory, "float.onnx"), Path(directory, "quantised.onnx")
        source.write_bytes(graph)
        quantize_static(
            source,
            output,
            CropReader(batches),
            op_types_to_quantize=["Conv"],
            per_channel=True,
            activation_type=QuantType.QUInt8,
            reduce_range=True,  # without VNNI, x86 saturates full-range products
        )
        return output.read_bytes()


def main(model: str, calibration_path: str, test_path: str) -> None:
    cv2.setNumThreads(1)
    original, quantised = Detector(model), Detector(model)
    samples = find_labelled_samples(Path(calibration_path))
    presentations = [sample.load() for sample in samples[:: 1 + len(samples) // CALIBRATION_COUNT]]
    calibration = [
        original.preprocess(item) for item in presentations if original.judge(item).score is not None
    ]
    for member in original.model.manifest.members:
        if member.name.startswith(NETWORK_PREFIXES):
            batches = [preprocessed.get_crops(member.crop) for preprocessed in calibration]
            graph = quantise_graph(original.model.graphs[member.name], batches)
            quantised.networks[member.name] = MemberNetwork(graph)

    samples, rows = find_labelled_samples(Path(test_path)), []
    for sample in samples[:: 1 + (len(samples) - 1) // MAX_TEST_COUNT]:
        presentation, row = sample.load(), []
        for detector in original, quantised:
            start_s = time.thread_time()
            result = detector.judge(presentation)
            row.append((result.score, 1000 * (time.thread_time() - start_s), sample.meta.label == "spoof"))
        if result.score is not None:
            rows.append(row)
    scores, times_ms, (is_spoof, _) = np.transpose(rows, (2, 1, 0))
    for name, column, column_ms in zip(("float32", "8-bit"), scores, times_ms, strict=True):
        error_rate = teer(column[is_spoof == 0], column[is_spoof == 1])
        print(f"{name}: {np.median(column_ms):.1f} ms, TEER {error_rate:.1%}")
    is_live = scores < original.model.manifest.threshold
    print(f"{np.count_nonzero(is_live[0] != is_live[1])} of {len(rows)} verdicts change")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])

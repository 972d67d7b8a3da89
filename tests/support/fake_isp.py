"""The tuning files and the image signal processor of the fake libcamera."""

import json
import os
import tempfile
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from raspireader_pad.readers import tuning
from support.sensors import SENSORS


@cache
def install_stock_tunings():
    """Create the equivalent of /usr/share/libcamera/ipa, and return its `TemporaryDirectory`."""
    directory = tempfile.TemporaryDirectory(prefix="stock-tuning-")
    algorithms = [{"rpi.alsc": {"omega": 1.3, "n_iter": 100}}, {"rpi.contrast": {"ce_enable": 1}}]
    for platform in "vc4", "pisp":
        Path(directory.name, "rpi", platform).mkdir(parents=True)
        for name in SENSORS:
            content = {"version": 2.0, "target": platform, "sensor": name, "algorithms": algorithms}
            Path(directory.name, "rpi", platform, f"{name}.json").write_text(json.dumps(content))
    tuning.STOCK_DIRECTORIES = [Path(directory.name)]
    return directory


def load_tuning(platform, sensor):
    """Search for the file as libcamera's ipa_proxy.cpp does, and return its algorithms by name."""
    name = sensor.model + "_mono" * sensor.is_monochrome
    search_path = [*os.environ.get("LIBCAMERA_IPA_CONFIG_PATH", "").split(":"), install_stock_tunings().name]
    paths = (Path(directory, "rpi", platform, f"{name}.json") for directory in search_path if directory)
    path = Path(os.environ.get("LIBCAMERA_RPI_TUNING_FILE") or next(filter(Path.is_file, paths)))
    content = json.loads(path.read_text())
    assert (content["target"], content["sensor"]) == (platform, name), f"{path} is for other hardware"
    return {key: value for algorithm in content["algorithms"] for key, value in algorithm.items()}


class ImageProcessor:
    def __init__(self, algorithms, controls, platform):
        stages = {
            "denoise": controls.get("NoiseReductionMode", 1),
            "sharpening": controls.get("Sharpness", 1),
            "adaptive_contrast": algorithms["rpi.contrast"]["ce_enable"],
            "adaptive_lens_shading": algorithms["rpi.alsc"]["n_iter"],
        }
        self.enabled_stages = [name for name, value in stages.items() if value]
        self._has_temporal_denoise = platform == "pisp" and "denoise" in self.enabled_stages
        self._previous_image = None

    def process_frame(self, image):
        if "adaptive_lens_shading" in self.enabled_stages:
            means = image.mean(axis=(0, 1)) + 1
            image = cv2.transform(image, np.diag((means.mean() / means) ** 0.1))
        if self._has_temporal_denoise:
            previous = image if self._previous_image is None else self._previous_image
            image = self._previous_image = cv2.addWeighted(image, 0.5, previous, 0.5, 0)
        if "adaptive_contrast" in self.enabled_stages:
            image = cv2.addWeighted(image, 1.1, image, 0, -0.1 * image.mean())
        if "sharpening" in self.enabled_stages:
            image = cv2.addWeighted(image, 1.5, cv2.blur(image, (3, 3)), -0.5, 0)
        return image

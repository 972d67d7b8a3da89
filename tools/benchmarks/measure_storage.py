"""Compare PNG with `.frame` on simulated full-size presentations: size, and CPU time to save and replay."""

import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import mean, median

import cv2

from raspireader_pad import Detector, load_presentation
from raspireader_pad.datasets.storage import save_presentation
from raspireader_pad.simulation import dataset_plan


def main() -> None:
    cv2.setNumThreads(1)
    detector, rows = Detector("demo"), defaultdict(list)
    with tempfile.TemporaryDirectory() as directory:
        for index, spec in enumerate(dataset_plan(2)):
            presentation = spec.render(0)
            for name in "png", "frame":
                path, start = Path(directory, f"{name}-{index}"), time.process_time()
                save_presentation(presentation, path, compact=name == "frame")
                saved = time.process_time()
                loaded_presentation = load_presentation(path)
                loaded = time.process_time()
                detector.judge(loaded_presentation)
                judged = time.process_time()
                size = sum(file.stat().st_size for file in path.iterdir())
                rows[name].append((size, saved - start, loaded - saved, judged - saved))
    for name, measurements in rows.items():
        sizes, *durations = zip(*measurements, strict=True)
        save_ms, load_ms, replay_ms = (1000 * median(values) for values in durations)
        print(
            f"{name}: {mean(sizes) / 1e6:.2f} MB, "
            f"save {save_ms:.0f} ms, load {load_ms:.0f} ms, replay {replay_ms:.0f} ms"
        )


if __name__ == "__main__":
    main()

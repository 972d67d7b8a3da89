"""Commission every sensor, board and arrangement, and measure leaks, with picamera2 on the libcamera stub.

MODEL is a simulated model for 500 ppi, which stands in for the training step.
"""

import argparse
import itertools
import logging
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from msgspec.structs import replace
from support.commissioning import commission_reader, run_command, write_config
from support.daemon import run_daemon
from support.reader import FakeReaderHardware, wait_until

from raspireader_pad.config import load_config
from raspireader_pad.errors import UnscorableError
from raspireader_pad.profile import NO_PROCESSING, Processing
from raspireader_pad.readers.camera_reader import CameraReader
from raspireader_pad.readers.configuration import get_profile_path, write_profile

SENSORS = ("ov5647", "imx219", "imx477", "imx708", "imx296")
BOARDS = ("pi4", "pi5")
ARRANGEMENTS = ("simultaneous", "multiplexer", "gpio-multiplexer")
FAILED_OPEN_COUNT, RELOAD_COUNT = 1000, 100
SEGMENT_COUNT = 5
MAX_DESCRIPTOR_GROWTH, MAX_MEMORY_GROWTH_MB = 8, 10


def run_matrix(model: Path, boards: list[str]) -> bool:
    failure_count = 0
    for combination in itertools.product(SENSORS, boards, ARRANGEMENTS):
        start_time, outcome = time.monotonic(), "passed"
        try:
            commission_reader(model, *combination, all_steps=True)
        except Exception as error:
            failure_count, outcome = failure_count + 1, f"FAILED: {error!r}"
        print(*combination, outcome, f"({time.monotonic() - start_time:.0f} s)", flush=True)
    return not failure_count


def measure_usage() -> tuple[int, float]:
    """Return the count of open descriptors, and the resident memory in MB."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return len(list(Path("/proc/self/fd").iterdir())), int(status["VmRSS"].split()[0]) / 1000


def check_flat_usage(name: str, count: int, action: Callable[[int], None]) -> bool:
    """Compare the peak usage in the last segment of the run with that in the second, after the warm-up."""
    peaks = []
    for indices in itertools.batched(range(count), count // SEGMENT_COUNT, strict=True):
        samples = []
        for index in indices:
            action(index)
            samples.append(measure_usage())
        peaks.append(tuple(map(max, zip(*samples, strict=True))))
    descriptors, memory_mb = zip(*peaks, strict=True)
    is_flat = (
        descriptors[-1] - descriptors[1] <= MAX_DESCRIPTOR_GROWTH
        and memory_mb[-1] - memory_mb[1] <= MAX_MEMORY_GROWTH_MB
    )
    print(
        f"{count} {name}: peak descriptors {list(descriptors)}, peak MB {[round(mb) for mb in memory_mb]}",
        "passed" if is_flat else "FAILED",
        flush=True,
    )
    return is_flat


def check_failed_opens() -> bool:
    with FakeReaderHardware(board="pi5") as hardware:
        hardware.cameras["direct"].acquired = True
        with CameraReader(hardware.profile) as reader:

            def open_busy_camera(_: int) -> None:
                with suppress(UnscorableError):
                    reader.capture_raw_frames()
                assert "Device or resource busy" in reader.last_error

            return check_flat_usage("failed opens", FAILED_OPEN_COUNT, open_busy_camera)


def check_reloads(model: Path) -> bool:
    with tempfile.TemporaryDirectory(prefix="pad-") as directory, FakeReaderHardware(board="pi5") as hardware:
        config_file = write_config(directory)
        config_file.write_text(f'{config_file.read_text()}model = "{model}"\n')
        config = load_config(config_file)
        write_profile(get_profile_path(config.state_dir), hardware.profile)
        with run_daemon(config) as client:

            def reload_after_timeout(index: int) -> None:
                """The timeout leaves an exception that refers to frames. A new tuning restarts libcamera."""
                assert client.verify(0.3).verdict != "live"
                processing = Processing() if index % 10 == 0 else NO_PROCESSING
                write_profile(
                    get_profile_path(config.state_dir), replace(hardware.profile, processing=processing)
                )
                run_command("reload", "--config", config_file)
                wait_until(lambda: client.status().ready)
                assert hardware.cameras["ftir"].enabled_stages == processing.list_enabled_stages()

            return check_flat_usage("reloads", RELOAD_COUNT, reload_after_timeout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL", type=Path)
    parser.add_argument("--only", choices=("leaks", *BOARDS), help="Run one part.")
    arguments = parser.parse_args()
    model, results = arguments.model.absolute(), []
    logging.disable(logging.ERROR)
    if arguments.only in (None, "leaks"):
        results += [check_failed_opens(), check_reloads(model)]
    if arguments.only != "leaks":
        results.append(run_matrix(model, [arguments.only] if arguments.only else list(BOARDS)))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()

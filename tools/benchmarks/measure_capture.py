"""Measure the daemon's latency, idle load and memory with picamera2 on the libcamera stub.

Usage: measure_capture.py [FRAME_RATE [THREADS]]

It serves the demo model, with frames of the original reader's size.
"""

import ctypes
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

import cv2
from support.daemon import run_daemon
from support.reader import FakeReaderHardware, wait_until

from raspireader_pad.config import Config
from raspireader_pad.presentation import Image
from raspireader_pad.profile import reference_profile
from raspireader_pad.readers.configuration import get_profile_path, write_profile
from raspireader_pad.scoring.model import Model, locate_model
from raspireader_pad.service.lifecycle import configure_allocator
from raspireader_pad.simulation import touch
from raspireader_pad.simulation.fingers import make_finger


def format_memory_usage(stub_bytes: int) -> str:
    rows = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    rss_mb = {row[0]: int(row[1]) * 1024 / 1e6 for row in rows if row[0].startswith("Rss")}
    # The stub's camera buffers are unlinked files, and it maps each one a second time.
    buffer_sizes = re.findall(r"\(deleted\)\n(?:.*\n)+?Rss: +(\d+)", Path("/proc/self/smaps").read_text())
    buffer_mb = sum(map(int, buffer_sizes)) * 1024 / 1e6 / 2
    heap_mb = rss_mb["RssAnon:"] - stub_bytes / 1e6
    code_mb = rss_mb["RssFile:"] + rss_mb["RssShmem:"] - 2 * buffer_mb
    total_mb = heap_mb + code_mb + buffer_mb
    return f"{total_mb:.0f} MB: heap {heap_mb:.0f}, code {code_mb:.0f}, buffers {buffer_mb:.0f}"


def main() -> None:
    configure_allocator()
    cv2.setNumThreads(1)  # so that the stub's work stays in its own threads
    frame_rate = float(sys.argv[1]) if sys.argv[1:] else 30
    with ExitStack() as stack:
        hardware = stack.enter_context(FakeReaderHardware(reference_profile(), frame_rate=frame_rate))
        frames = hardware.render_frames(touch(7, subject=1))
        make_finger.cache_clear()
        ctypes.CDLL(None).malloc_trim(0)  # release the simulator's memory
        # The stub holds four images per view: finger, empty platen, noise and output.
        stub_bytes = 4 * sum(frame.nbytes for frame in frames.values())
        state_directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="pad-"))
        write_profile(get_profile_path(state_directory), hardware.profile)
        config = Config(
            model="demo",
            threads=int(sys.argv[2]) if sys.argv[2:] else Config().threads,
            state_dir=state_directory,
            endpoint=f"ipc://{state_directory}/request",
            events=f"ipc://{state_directory}/events",
            allow_simulated=True,
            accept_model=Model.read(locate_model("demo")).digest,
        )
        executor = stack.enter_context(ThreadPoolExecutor(1))
        client = stack.enter_context(run_daemon(config))

        def get_daemon_cpu_time_s() -> float:
            return time.process_time() - sum(camera.cpu_time_s for camera in hardware.cameras.values())

        start_cpu_time_s = get_daemon_cpu_time_s()
        assert client.verify(timeout=8).reason == "timeout"
        print(f"waiting for a finger: {(get_daemon_cpu_time_s() - start_cpu_time_s) / 8:.1%} of a core")

        ftir_camera = hardware.cameras["ftir"]
        original_source = ftir_camera.source
        pending_frames: list[dict[str, Image]] = []
        placement_times: list[float] = []
        latencies_ms, scoring_times_ms, cpu_times_ms = [], [], []

        def place_finger_between_frames(exposure_time_ns: int) -> object:
            if pending_frames:
                hardware.show_frames(**pending_frames.pop())
                placement_times.append(exposure_time_ns / 1e9)
            return original_source(exposure_time_ns)

        ftir_camera.source = place_finger_between_frames
        for _ in range(40):
            hardware.hints.clear()
            future = executor.submit(lambda: (client.verify(timeout=30), time.monotonic()))
            wait_until(lambda: "place" in hardware.hints)
            start_cpu_time_s = get_daemon_cpu_time_s()
            pending_frames.append(frames)
            result, reply_time = future.result()
            assert result.score is not None, result
            latencies_ms.append(1000 * (reply_time - placement_times[-1]))
            cpu_times_ms.append(1000 * (get_daemon_cpu_time_s() - start_cpu_time_s))
            scoring_times_ms.append(result.timings_ms["imaging"] + result.timings_ms["members"])
            hardware.lift_finger()
        print(
            f"first stable frame to verdict: median {statistics.median(latencies_ms):.0f} ms,"
            f" min {min(latencies_ms):.0f}; two periods are {2000 / frame_rate:.0f},"
            f" and scoring {statistics.median(scoring_times_ms):.0f}"
        )
        overheads = [
            (latency_ms - 2000 / frame_rate) / scoring_ms - 1
            for latency_ms, scoring_ms in zip(latencies_ms, scoring_times_ms, strict=True)
        ]
        print(f"overhead / scoring: median {statistics.median(overheads):.0%}, max {max(overheads):.0%}")
        print(f"CPU time from placement to verdict: median {statistics.median(cpu_times_ms):.0f} ms")
        print(f"memory: {format_memory_usage(stub_bytes)}")


if __name__ == "__main__":
    main()

"""A door that opens for a live, enrolled finger. It needs matcher.py beside it, and nbis-python.

python kiosk.py enrol ann
python kiosk.py verify
python kiosk.py run --unlock "gpioset --toggle 3s,0 GPIO26=1"
"""

import argparse
import shlex
import subprocess
import sys
import time
from pathlib import Path

from matcher import Gallery, GalleryError

from raspireader_pad import Client, PadError, Result

TOUCH_COUNT = 3
MAX_ATTEMPTS = 3  # for each touch
TOUCH_TIMEOUT_S = 30
IDLE_TIMEOUT_S = 600  # one long request: a finger that lands between two must be placed again
ERROR_DELAY_S = 5
ENROLMENT_MIN_QUALITY, VERIFICATION_MIN_QUALITY = 25, 10


class AccessDeniedError(Exception):
    def __init__(self, message: str, retry_after_s: float = 0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


def capture_live_print(reader: Client, min_quality: int, timeout_s: float = TOUCH_TIMEOUT_S) -> bytes:
    for _ in range(MAX_ATTEMPTS):
        result = reader.verify(
            timeout_s, min_quality=min_quality, on_guidance=lambda guidance: print(guidance.prompt)
        )
        if result.verdict == "live":
            return result.image
        if result.verdict != "retry" or result.reason in ("timeout", "cancelled", "busy", "locked_out"):
            break
        print(f"Try again: {result.detail}")
    raise build_denial(result)


def build_denial(result: Result) -> AccessDeniedError:
    if result.verdict == "spoof":
        return AccessDeniedError("the finger was not accepted")  # a score would help an attacker
    if result.verdict == "fault":
        return AccessDeniedError(f"out of order, call a technician: {result.detail}", ERROR_DELAY_S)
    return AccessDeniedError(result.detail, result.retry_after_s or 0.1)


def enrol_person(reader: Client, gallery: Gallery, name: str) -> None:
    gallery.validate_new_name(name)
    images = []
    for number in range(1, TOUCH_COUNT + 1):
        print(f"Touch {number} of {TOUCH_COUNT}")
        images.append(capture_live_print(reader, ENROLMENT_MIN_QUALITY))
    gallery.enrol_finger(name, images)
    print(f"enrolled: {name}")


def admit_person(reader: Client, gallery: Gallery, unlock_command: list[str], timeout_s: float) -> None:
    name = gallery.identify_finger(capture_live_print(reader, VERIFICATION_MIN_QUALITY, timeout_s))
    if name is None:
        raise AccessDeniedError("the finger is not enrolled")
    print(f"open: {name}")
    if unlock_command:
        subprocess.run(unlock_command, check=True)


def run_door(reader: Client, gallery: Gallery, unlock_command: list[str]) -> None:
    while True:
        try:
            admit_person(reader, gallery, unlock_command, IDLE_TIMEOUT_S)
        except AccessDeniedError as error:
            print(f"closed: {error}")
            time.sleep(error.retry_after_s)
        except PadError as error:  # the client reconnects when the daemon is back
            print(f"closed: {error}")
            time.sleep(ERROR_DELAY_S)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["enrol", "verify", "run"])
    parser.add_argument("name", nargs="?", default="", help="the person to enrol")
    parser.add_argument("--gallery", type=Path, default=Path("gallery"))
    parser.add_argument("--unlock", type=shlex.split, default=[], help="the command that releases the lock")
    parser.add_argument("--endpoint", default="ipc:///run/raspireader-pad/request")
    parser.add_argument("--allow-simulated", action="store_true")
    options = parser.parse_args()
    if bool(options.name) != (options.command == "enrol"):
        parser.error("enrol takes a name, and the other commands take none")
    sys.stdout.reconfigure(line_buffering=True)
    gallery = Gallery(options.gallery)
    try:
        with Client(options.endpoint, allow_simulated=options.allow_simulated) as reader:
            match options.command:
                case "enrol":
                    enrol_person(reader, gallery, options.name)
                case "verify":
                    admit_person(reader, gallery, options.unlock, TOUCH_TIMEOUT_S)
                case "run":
                    run_door(reader, gallery, options.unlock)
    except (AccessDeniedError, GalleryError, PadError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"closed: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()

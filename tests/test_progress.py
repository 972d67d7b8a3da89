import os
import pty
import subprocess
import sys
from contextlib import suppress

SCRIPT = """
import time
from raspireader_pad import progress
progress._FIRST_LOG_DELAY_S = 0
with progress.show_spinner("Loading"):
    time.sleep(0.3)
for item in progress.track_progress("ab", "[bold]Counting", 2):
    time.sleep(0.2)
    print(item)
"""


def test_terminal_progress_does_not_affect_piped_stdout():
    master_fd, slave_fd = pty.openpty()
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT],
        stdout=subprocess.PIPE,
        stderr=slave_fd,
        env=os.environ | {"TERM": "xterm"},
    ) as process:
        os.close(slave_fd)
        terminal_output = b""
        with suppress(OSError):  # raised when the process closes the terminal
            while chunk := os.read(master_fd, 4096):
                terminal_output += chunk
        os.close(master_fd)
        assert process.stdout.read() == b"a\nb\n"
    assert b"Loading" in terminal_output and b"[bold]Counting" in terminal_output


def test_non_terminal_progress_is_rate_limited():
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    assert (process.stdout, process.stderr) == ("a\nb\n", "[bold]Counting: 1/2\n")

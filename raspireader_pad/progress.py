"""Progress reporting on standard error."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext

_FIRST_LOG_DELAY_S = 2.0
_LOG_INTERVAL_S = 15.0


@contextmanager
def show_spinner(description: str) -> Iterator[None]:
    """Show a spinner during the block, if standard error is a terminal."""
    from rich.console import Console

    with Console(stderr=True).status(description) if sys.stderr.isatty() else nullcontext():
        yield


def track_progress[T](items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yield `items`, showing a progress bar on a terminal and printing periodic lines otherwise."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        # Piped results must stay on standard output.
        with Progress(
            console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()
        ) as bar:
            yield from bar.track(items, total=total, description=escape(description))
        return
    next_log_time = time.monotonic() + _FIRST_LOG_DELAY_S
    for completed_count, item in enumerate(items, 1):
        yield item
        if time.monotonic() >= next_log_time:
            print(f"{description}: {completed_count}/{total}", file=sys.stderr, flush=True)
            next_log_time = time.monotonic() + _LOG_INTERVAL_S

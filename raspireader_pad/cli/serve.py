"""The `serve` command, without Typer, whose libraries would stay resident for the daemon's lifetime."""

import logging
import signal
from functools import partial
from pathlib import Path
from typing import Any

from raspireader_pad.cli.arguments import OptionTable, parse_arguments
from raspireader_pad.cli.console_log import configure_logging
from raspireader_pad.cli.output import escape_unprintable
from raspireader_pad.config import load_config
from raspireader_pad.errors import PadError

log = logging.getLogger(__name__)

# Option -> parameter of `run_serve`. `service.run_daemon` declares the same options for Typer.
_FLAGS = {"--allow-simulated": "allow_simulated", "--wait-for-model": "wait_for_model"}
_OPTIONS: OptionTable = {
    "--config": ("config_path", Path),
    "--reader": ("reader", str),
    "--model": ("model", str),
    "--endpoint": ("endpoint", str),
    "--events": ("events_endpoint", str),
    "--state-dir": ("state_dir", str),
}


def parse_serve_arguments(arguments: list[str]) -> dict[str, Any] | None:
    """Return the parameters of `run_serve`, or None if Typer must show help or a usage error."""
    return parse_arguments(arguments, _FLAGS, _OPTIONS)


def run_serve(
    *,
    config_path: Path | None = None,
    reader: str | None = None,
    model: str | None = None,
    endpoint: str | None = None,
    events_endpoint: str | None = None,
    state_dir: str | None = None,
    allow_simulated: bool = False,
    wait_for_model: bool = False,
) -> None:
    """Run the daemon until a signal stops it."""
    from raspireader_pad.service.lifecycle import configure_allocator, open_daemon
    from raspireader_pad.service.systemd import SystemdNotifier, configure_journal_logging

    configure_allocator()
    configure_logging()
    read_config = partial(
        load_config,
        config_path,
        reader=reader,
        model=model,
        endpoint=endpoint,
        events=events_endpoint,
        state_dir=state_dir,
        allow_simulated=allow_simulated or None,
    )
    configure_journal_logging()
    try:
        config = read_config()
        with open_daemon(config, reload_config=read_config, wait_for_model=wait_for_model) as daemon:
            for signal_number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(signal_number, lambda *_: daemon.stop())
            signal.signal(signal.SIGHUP, lambda *_: setattr(daemon, "reload_requested", True))
            status_summary = daemon.get_status().format_summary()
            log.info(escape_unprintable(f"serving at {config.endpoint}: {status_summary}"))
            daemon.run()
    except (PadError, OSError) as error:
        SystemdNotifier().set_status(escape_unprintable(f"cannot start: {error}"))
        raise

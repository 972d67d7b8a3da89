"""Request the status of several readers at once, and print one table."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from raspireader_pad.cli.output import escape_unprintable, print_json
from raspireader_pad.errors import PadError
from raspireader_pad.service.client import Client
from raspireader_pad.service.endpoints import Endpoint
from raspireader_pad.service.messages import Status
from raspireader_pad.verdict import Verdict

_MAX_THREADS = 64
_COLUMNS = ("Endpoint", "Reader", "State", "Model", "Version", "Uptime", *map(str.title, Verdict), "Detail")


def fetch_status(endpoint: str, key: str | None, server_key: str | None) -> Status:
    """`server_key` may be a directory that holds HOST.key."""
    address = Endpoint.parse(endpoint).address
    if server_key and isinstance(address, tuple) and Path(server_key).is_dir():
        server_key = str(Path(server_key, f"{address[0]}.key"))
    with Client(endpoint, key=key, server_key=server_key) as client:
        return client.status()


def show_status_table(
    endpoints: Sequence[str], key: str | None, server_keys: Sequence[str | None], *, as_json: bool
) -> bool:
    """Return whether every reader is ready. A reader that cannot be reached gets a row with the error."""

    def try_fetch_status(endpoint: str, server_key: str | None) -> Status | str:
        try:
            return fetch_status(endpoint, key, server_key)
        except (PadError, OSError) as error:
            return str(error)

    with ThreadPoolExecutor(_MAX_THREADS) as executor:
        statuses = list(executor.map(try_fetch_status, endpoints, server_keys))
    ready_count = sum(isinstance(status, Status) and status.ready for status in statuses)
    if as_json:
        for endpoint, status in zip(endpoints, statuses, strict=True):
            fields = (
                {"ready": False, "error": status} if isinstance(status, str) else msgspec.to_builtins(status)
            )
            print_json({"endpoint": endpoint, **fields})
    else:
        rows = [
            list(map(escape_unprintable, row)) for row in (_COLUMNS, *map(_build_row, endpoints, statuses))
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print("  ".join(map(str.ljust, row, widths)).rstrip())
        print(f"{ready_count} of {len(statuses)} ready")
    return ready_count == len(statuses)


def _build_row(endpoint: str, status: Status | str) -> Sequence[object]:
    if isinstance(status, str):
        return endpoint, "-", "unreachable", *["-"] * (len(_COLUMNS) - 4), status
    notes = status.detail, *status.warnings, "[simulated]" if status.simulated else ""
    hours, minutes = divmod(int(status.uptime_s) // 60, 60)
    return (
        endpoint,
        status.reader_id or "-",
        "ready" if status.ready else "not ready",
        status.model or "-",
        status.version or "-",
        f"{hours // 24}d {hours % 24:02}:{minutes:02}",
        *(status.verdicts.get(verdict, 0) for verdict in Verdict),
        "; ".join(filter(None, notes)),
    )

"""Commands that connect to a running daemon as a client: `ask`, `status` and `watch`."""

import logging
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from raspireader_pad.cli.ask import run_ask
from raspireader_pad.cli.options import JsonFlag
from raspireader_pad.cli.output import escape_unprintable, format_result, print_json
from raspireader_pad.config import DEFAULT_ENDPOINT, DEFAULT_EVENTS, load_config
from raspireader_pad.service.messages import DEFAULT_TIMEOUT_S, MAX_QUALITY, MAX_TIMEOUT_S, Status
from raspireader_pad.verdict import ImageFormat, Level, Result

log = logging.getLogger(__name__)

_EndpointOption = Annotated[str, typer.Option("--endpoint", metavar="E", help="The daemon's request socket.")]
_KeyOption = Annotated[
    str | None, typer.Option("--key", metavar="FILE", help="For TCP: this client's .key_secret file.")
]
_ServerKeyOption = Annotated[
    str | None,
    typer.Option("--server-key", metavar="KEY", help="For TCP: the reader's public key, or its .key file."),
]


def request_verdict(
    endpoint: _EndpointOption = DEFAULT_ENDPOINT,
    press: Annotated[bool, typer.Option("--press", help="Request a press rather than a touch.")] = False,
    level: Annotated[
        Level | None,
        typer.Option("--level", help="Judge at this level, if it is stricter than the daemon's."),
    ] = None,
    timeout_s: Annotated[
        float,
        typer.Option(
            "--timeout", metavar="S", min=0, max=MAX_TIMEOUT_S, help="Seconds to wait for a finger."
        ),
    ] = DEFAULT_TIMEOUT_S,
    image_path: Annotated[
        Path | None,
        typer.Option(
            "--save-image", metavar="FILE", help="Delete FILE, then write a live fingerprint to it."
        ),
    ] = None,
    image_format: Annotated[
        ImageFormat, typer.Option("--image-format", help="The format of that image.")
    ] = "png",
    min_quality: Annotated[
        int,
        typer.Option(
            "--min-quality",
            metavar="N",
            min=0,
            max=MAX_QUALITY,
            help="Give retry for an image quality below N.",
        ),
    ] = 0,
    allow_simulated: Annotated[
        bool, typer.Option("--allow-simulated", help="Accept a simulated verdict.")
    ] = False,
    key: _KeyOption = None,
    server_key: _ServerKeyOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Request one verdict from the daemon. On a terminal, guidance is printed to standard error.

    Exit status: 0 live, 1 spoof, 2 usage error, 3 retry, 4 fault or any other error.
    """
    raise typer.Exit(
        run_ask(
            endpoint=endpoint,
            press=press,
            level=level,
            timeout_s=timeout_s,
            image_path=image_path,
            image_format=image_format,
            min_quality=min_quality,
            allow_simulated=allow_simulated,
            key=key,
            server_key=server_key,
            as_json=as_json,
        )
    )


def show_status(
    endpoint_arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ENDPOINT]...", help="Request sockets. Several give one table."),
    ] = None,
    endpoint_options: Annotated[
        list[str] | None,
        typer.Option("--endpoint", metavar="E", help=f"The same as an ENDPOINT. Default: {DEFAULT_ENDPOINT}"),
    ] = None,
    key: _KeyOption = None,
    server_keys: Annotated[
        list[str] | None,
        typer.Option(
            "--server-key",
            metavar="KEY",
            help="For TCP: the reader's public key, its .key file, or a directory of HOST.key files."
            " Give it once, or once for each endpoint.",
        ),
    ] = None,
    config_path: Annotated[
        Path | None,
        typer.Option("--config", metavar="FILE", help="On a reader: take the endpoint and key from FILE."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show the status of one daemon or several. The exit status is 0 only if all are ready."""
    from raspireader_pad.cli.status_table import fetch_status, show_status_table
    from raspireader_pad.service.local_status import fetch_local_status

    if config_path and (endpoint_arguments or endpoint_options or key or server_keys):
        raise typer.BadParameter("--config excludes endpoints, --key and --server-key")
    if endpoint_arguments and endpoint_options:  # their order, which --server-key follows, would be lost
        raise typer.BadParameter("give the endpoints either as arguments or with --endpoint")
    endpoints = endpoint_arguments or endpoint_options or [DEFAULT_ENDPOINT]
    endpoint_keys: list[str | None] = [*server_keys] if server_keys else [None]
    if len(endpoint_keys) == 1:
        endpoint_keys *= len(endpoints)
    if len(endpoint_keys) != len(endpoints):
        raise typer.BadParameter(
            f"expected 1 or {len(endpoints)} keys, got {len(endpoint_keys)}", param_hint="--server-key"
        )
    if len(endpoints) > 1:
        raise typer.Exit(0 if show_status_table(endpoints, key, endpoint_keys, as_json=as_json) else 1)
    if config_path:
        status = fetch_local_status(load_config(config_path))
    else:
        status = fetch_status(endpoints[0], key, endpoint_keys[0])
    if as_json:
        print_json(status)
    else:
        print(escape_unprintable(status.format_summary()))
        settings = f"{status.mode} mode" + (f", {status.level} level" if status.level else "")
        print(escape_unprintable(f"{status.pending} pending, {settings}, up {status.uptime_s:.0f} s"))
        print(", ".join(f"{count} {verdict}" for verdict, count in status.verdicts.items()))
        if status.reader_id:
            print(escape_unprintable(f"reader {status.reader_id}, version {status.version}"))
    raise typer.Exit(0 if status.ready else 1)


def watch_events(
    events_endpoint: Annotated[
        str, typer.Option("--events", metavar="E", help="The daemon's event socket.")
    ] = DEFAULT_EVENTS,
    event_count: Annotated[
        int | None, typer.Option("--count", metavar="N", min=1, help="Stop after N events.")
    ] = None,
    key: _KeyOption = None,
    server_key: _ServerKeyOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Print the daemon's events as they arrive."""
    from raspireader_pad.service.transport import subscribe_to_events

    log.info("waiting for events from %s", escape_unprintable(events_endpoint))
    with closing(subscribe_to_events(events_endpoint, key=key, server_key=server_key)) as events:
        for topic, event in islice(events, event_count):
            if as_json:
                print_json({"topic": topic, **event})
            else:
                id_suffix = "" if event.get("id") is None else f"  (request {event['id']})"
                print(escape_unprintable(f"{topic:<8}  {_format_event(topic, event)}{id_suffix}"), flush=True)


def _format_event(topic: str, event: dict[str, Any]) -> str:
    try:
        match topic:
            case "verdict":
                return format_result(msgspec.convert({**event, "image": None}, Result))
            case "health":
                return msgspec.convert(event, Status).format_summary()
    except msgspec.ValidationError:
        pass  # a newer daemon may use another schema, so print the raw event
    return str(event.get("hint", event))

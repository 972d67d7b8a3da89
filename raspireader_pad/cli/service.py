"""Commands that run and administer the daemon: `demo`, `serve`, `reload`, `audit`, `keys` and `schema`."""

import json
import sys
import tempfile
from collections.abc import Iterator
from datetime import datetime
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from raspireader_pad.cli.options import ConfigOption, JsonFlag, ModelOption, ReaderOption, StateDirOption
from raspireader_pad.cli.output import escape_unprintable, format_result, print_json
from raspireader_pad.cli.serve import run_serve
from raspireader_pad.config import DEFAULT_ENDPOINT, DEFAULT_EVENTS, Config, load_config
from raspireader_pad.errors import ServiceError
from raspireader_pad.filesystem import expand_user
from raspireader_pad.verdict import Result, Verdict

if TYPE_CHECKING:
    from raspireader_pad.service.audit import AuditRecord, ChangeRecord

_DEFAULT_AUDIT_RECORD_COUNT = 20
_DEMO_TOUCH_COUNT = 8
_DEMO_PRESS_COUNT = 4
_DEMO_HEADER = f"""\
This is a simulation: synthetic fingers, scored by a model trained on synthetic fingers.
The daemon and its sockets are the real ones, and it receives the requests that a kiosk would send.

{"presentation":<36}verdict"""
_DEMO_FOOTER = """
Scores range from 0 to 1, and higher is more like a spoof. Only `live` comes with an image for the matcher.
These verdicts say nothing about real fingers: a real reader needs a model trained on its own captures."""


def run_demo(as_json: JsonFlag = False) -> None:
    """Start the daemon on simulated fingers, and request a few verdicts."""
    from concurrent.futures import ThreadPoolExecutor

    from raspireader_pad.readers.simulated import generate_materials
    from raspireader_pad.scoring.model import Model, locate_model
    from raspireader_pad.service.client import Client
    from raspireader_pad.service.lifecycle import open_daemon

    press_flags = [False] * _DEMO_TOUCH_COUNT
    if Model.read(locate_model("demo")).manifest.press:
        press_flags += [True] * _DEMO_PRESS_COUNT
    with tempfile.TemporaryDirectory(prefix="pad-") as directory:
        config = Config(
            reader="simulated",
            model="demo",
            state_dir=directory,
            endpoint=f"ipc://{directory}/request",
            events=f"ipc://{directory}/events",
        )
        with (
            open_daemon(config) as daemon,
            ThreadPoolExecutor(1) as executor,
            Client(config.endpoint, allow_simulated=True) as client,
        ):
            daemon_future = executor.submit(daemon.run)
            try:
                if not as_json:
                    print(_DEMO_HEADER)
                for press, material in zip(press_flags, generate_materials(), strict=False):
                    result = client.verify(timeout=60, press=press)
                    if result.verdict is Verdict.FAULT:
                        raise ServiceError(f"the demo failed with {result.reason}: {result.detail}")
                    _print_demo_result(result, material, press=press, as_json=as_json)
            finally:
                daemon.stop()
                daemon_future.result()
    if not as_json:
        print(_DEMO_FOOTER)


def _print_demo_result(result: Result, material: str | None, *, press: bool, as_json: bool) -> None:
    description = f"spoof of {material}" if material else "live finger"
    if as_json:
        print_json({"placed": description, "mode": "press" if press else "touch", **result.to_dict()})
        return
    if press:
        description += ", pressed"
    is_misclassified = result.verdict is (Verdict.LIVE if material else Verdict.SPOOF)
    print(f"{description:<36}{format_result(result)}{'  (wrong)' if is_misclassified else ''}", flush=True)


def run_daemon(
    config_path: ConfigOption = None,
    reader: ReaderOption = None,
    model: ModelOption = None,
    endpoint: Annotated[
        str | None,
        typer.Option("--endpoint", metavar="E", help=f"The request socket. Default: {DEFAULT_ENDPOINT}"),
    ] = None,
    events_endpoint: Annotated[
        str | None, typer.Option("--events", metavar="E", help=f"The event socket. Default: {DEFAULT_EVENTS}")
    ] = None,
    state_dir: StateDirOption = None,
    allow_simulated: Annotated[
        bool,
        typer.Option(
            "--allow-simulated",
            help="Allow a simulated model with the cameras, or another reader on the default endpoints.",
        ),
    ] = False,
    wait_for_model: Annotated[
        bool, typer.Option("--wait-for-model", help="Start even with no model installed, and wait for one.")
    ] = False,
) -> None:
    """Run the daemon that captures fingers and returns verdicts."""
    run_serve(
        config_path=config_path,
        reader=reader,
        model=model,
        endpoint=endpoint,
        events_endpoint=events_endpoint,
        state_dir=state_dir,
        allow_simulated=allow_simulated,
        wait_for_model=wait_for_model,
    )


def reload_daemon(config_path: ConfigOption = None, state_dir: StateDirOption = None) -> None:
    """Reload the running daemon's configuration and model."""
    from raspireader_pad.service.control import ControlCommand, send_command

    state_directory = Path(expand_user(state_dir) if state_dir else load_config(config_path).state_dir)
    if send_command(state_directory, ControlCommand("reload")) is None:
        raise ServiceError(f"no daemon is running on {state_directory}")
    print("Reloaded.")


def show_audit_records(
    config_path: ConfigOption = None,
    state_dir: StateDirOption = None,
    record_count: Annotated[
        int | None,
        typer.Option(
            "--last",
            metavar="N",
            min=1,
            max=10**9,
            help=f"Only the latest N records. Default for text output: {_DEFAULT_AUDIT_RECORD_COUNT}.",
        ),
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(
            "--since", metavar="TIME", help="Such as 2027-01-31 or 2027-01-31T09:00Z. Default zone: local."
        ),
    ] = None,
    request_id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="Only this transaction.")
    ] = None,
    show_changes: Annotated[
        bool, typer.Option("--changes", help="Print starts and changes of model or configuration instead.")
    ] = False,
    as_csv: Annotated[
        bool, typer.Option("--csv", help="Print CSV that is safe to open in a spreadsheet.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Print past verdicts from the audit trail, oldest first."""
    from raspireader_pad.service import audit

    if show_changes and request_id is not None:
        raise typer.BadParameter("--changes and --id are mutually exclusive")
    if as_csv and as_json:
        raise typer.BadParameter("--csv and --json are mutually exclusive")
    try:
        start_time = datetime.fromisoformat(since).astimezone() if since else None
    except (ValueError, OverflowError):
        raise typer.BadParameter(
            f"expected an ISO 8601 time such as 2027-01-31T09:00, got {since!r}", param_hint="--since"
        ) from None
    if record_count is None and not (as_csv or as_json or since):
        record_count = _DEFAULT_AUDIT_RECORD_COUNT
    state_directory = Path(load_config(config_path, state_dir=state_dir).state_dir)
    lazy_records: Iterator[AuditRecord | ChangeRecord] = (
        audit.read_change_records(state_directory, last=record_count, since=start_time)
        if show_changes
        else audit.read_audit_records(state_directory, last=record_count, since=start_time, id=request_id)
    )
    # Fetch the first record now, so that a database error precedes any output.
    records = chain(list(islice(lazy_records, 1)), lazy_records)
    if as_csv:
        record_type = audit.ChangeRecord if show_changes else audit.AuditRecord
        audit.write_csv(records, sys.stdout, record_type.__struct_fields__)
        return
    for record in records:
        if as_json:
            print_json(record)
        elif isinstance(record, audit.ChangeRecord):
            print(
                escape_unprintable(f"{record.time[:19]}Z  {record.event:<7}  {json.dumps(record.settings)}")
            )
        else:
            print(escape_unprintable(_format_audit_record(record)))


def _format_audit_record(record: "AuditRecord") -> str:
    score = "-" if record.score is None else f"{record.score:.3f}"
    outcome = f"{record.verdict:<5}  {record.reason:<15}  {score:>5}"
    return f"{record.time[:19]}Z  {outcome}  {record.id or '-'}{'  [simulated]' if record.simulated else ''}"


def generate_keys(
    base_path: Annotated[Path, typer.Argument(metavar="NAME", help="Writes NAME.key and NAME.key_secret.")],
    as_json: JsonFlag = False,
) -> None:
    """Generate a key pair for TCP: one for the reader, and one for each client."""
    from raspireader_pad.service.authentication import create_key_files, load_public_key

    public_file, secret_file = create_key_files(base_path)
    public_key = load_public_key(public_file).decode()
    if as_json:
        print_json(
            {"public_key": public_key, "public_file": str(public_file), "secret_file": str(secret_file)}
        )
    else:
        print(escape_unprintable(f"Public key, also in {public_file}: {public_key}"))
        print(escape_unprintable(f"Secret key, which should never leave this machine: {secret_file}"))


def show_message_schema() -> None:
    """Print the JSON Schema of requests, replies and events."""
    from raspireader_pad.service.messages import build_message_schema

    print(msgspec.json.format(msgspec.json.encode(build_message_schema())).decode())

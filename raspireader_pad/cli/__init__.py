"""The `raspireader-pad` program. Commands import their heavy dependencies lazily, to keep startup fast."""

import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

from raspireader_pad.cli.output import exit_with_error
from raspireader_pad.config import DEFAULT_STATE_DIR
from raspireader_pad.errors import PadError, translate_memory_errors

if TYPE_CHECKING:
    import typer

# Command name -> (module in this package, function or Typer group), in the order of `--help`.
_COMMANDS = {
    "demo": ("service", "run_demo"),
    "serve": ("service", "run_daemon"),
    "reload": ("service", "reload_daemon"),
    "ask": ("client", "request_verdict"),
    "watch": ("client", "watch_events"),
    "status": ("client", "show_status"),
    "audit": ("service", "show_audit_records"),
    "backup": ("backup", "back_up_reader"),
    "restore": ("backup", "restore_reader"),
    "keys": ("service", "generate_keys"),
    "schema": ("service", "show_message_schema"),
    "replay": ("data", "replay_presentations"),
    "simulate": ("data", "simulate_dataset"),
    "train": ("training", "run_training"),
    "evaluate": ("data", "run_evaluation"),
    "experiment": ("training", "run_experiment"),
    "model": ("model", "model_commands"),
    "doctor": ("setup", "run_diagnostics"),
    "bench": ("setup", "run_benchmark"),
    "setup": ("setup", "serve_setup_page"),
    "target": ("setup", "write_calibration_target"),
    "geometry": ("setup", "calibrate_geometry"),
    "collect": ("collection", "collect_captures"),
    "review": ("collection", "review_captures"),
    "export": ("collection", "export_captures"),
    "erase": ("collection", "erase_captures"),
    "calibrate": ("training", "run_recalibration"),
}
_CAMERA_COMMANDS = {"serve", "doctor", "setup", "geometry", "collect"}
_TRAINING_DEPENDENCIES = {"torch", "sklearn", "matplotlib", "onnx"}


def build_app(arguments: list[str]) -> "typer.Typer":
    """Build the Typer application.

    If `arguments` starts with a command name, only that command is registered, which shortens startup.
    """
    import typer

    from raspireader_pad.cli.global_options import prepare_command

    app = typer.Typer(
        help="Fingerprint spoof detection for the RaspiReader.",
        callback=prepare_command,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        # Typer's tracebacks show local variables, which may hold fingerprint images.
        pretty_exceptions_enable=False,
    )
    for name in _COMMANDS.keys() & arguments[:1] or _COMMANDS:
        module_name, attribute_name = _COMMANDS[name]
        command = getattr(import_module(f"{__name__}.{module_name}"), attribute_name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def _run_command(arguments: list[str]) -> None:
    from raspireader_pad.cli.serve import parse_serve_arguments, run_serve

    if arguments[:1] != ["serve"] or (parameters := parse_serve_arguments(arguments[1:])) is None:
        build_app(arguments)(prog_name="raspireader-pad")
        return
    try:
        run_serve(**parameters)
    except KeyboardInterrupt:  # during start-up; afterwards the daemon handles SIGINT
        sys.exit(130)


def main() -> None:
    # Unwind the stack as on Ctrl-C, so that partially written files are removed.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # nohup ignores SIGHUP
            signal.signal(signal_number, lambda number, _: sys.exit(128 + number))
    if sys.argv[1:2] == ["ask"]:
        from raspireader_pad.cli.ask import parse_ask_arguments, run_ask

        if (parameters := parse_ask_arguments(sys.argv[2:])) is not None:
            sys.exit(run_ask(**parameters))
    if _CAMERA_COMMANDS.intersection(sys.argv[1:2]):
        from raspireader_pad.memory_lock import lock_memory

        with suppress(OSError):  # it matters only with real cameras, and opening one logs a warning
            lock_memory()
    try:
        with translate_memory_errors():
            _run_command(sys.argv[1:])
    except ModuleNotFoundError as error:
        if error.name not in _TRAINING_DEPENDENCIES:
            raise
        exit_with_error(
            f"this command requires {error.name}: install raspireader-pad with the 'train' extra, "
            "as in pip install '.[train]'"
        )
    except PadError as error:
        exit_with_error(str(error))
    except OSError as error:
        if not error.filename:
            exit_with_error(str(error))
        path = os.fsdecode(error.filename)
        needs_root = isinstance(error, PermissionError) and path.startswith(str(DEFAULT_STATE_DIR))
        exit_with_error(f"{path}: {error.strerror}{'; use sudo' if needs_root else ''}")

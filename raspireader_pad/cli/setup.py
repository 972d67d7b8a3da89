"""Commands that commission a reader: `doctor`, `bench`, `setup`, `target` and `geometry`."""

import getpass
import logging
import os
import socket
import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer
from msgspec.structs import asdict

from raspireader_pad.cli.options import ConfigOption, JsonFlag, ModelOption, ReaderOption, StateDirOption
from raspireader_pad.cli.output import escape_unprintable, exit_with_error, print_json, print_table
from raspireader_pad.config import load_config
from raspireader_pad.errors import PadError, ServiceError
from raspireader_pad.filesystem import write_atomically

_ArrangementOption = Annotated[
    Literal["simultaneous", "multiplexer", "gpio-multiplexer"] | None,
    typer.Option("--arrangement", help="How the cameras are wired. Default: as in the profile, or inferred."),
]


def run_diagnostics(
    config_path: ConfigOption = None,
    reader: ReaderOption = None,
    model: ModelOption = None,
    state_dir: StateDirOption = None,
    test_hardware: Annotated[
        bool,
        typer.Option(
            "--hardware", help="Also lease the cameras, test them with prompts, and write a report."
        ),
    ] = False,
    report_path: Annotated[
        Path | None,
        typer.Option("--report", metavar="FILE.json", help="For --hardware. Default: a new file here."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check the computer, cameras, lights, profile, model and daemon. The daemon may be running."""
    from raspireader_pad.setup.doctor import run_checks
    from raspireader_pad.setup.hardware_report import build_report_path, run_hardware_checks

    config = load_config(config_path, reader=reader, model=model, state_dir=state_dir)
    if test_hardware:
        report_path = report_path or build_report_path()
        results = run_hardware_checks(config, _confirm_instruction, report_path)
    elif report_path:
        raise PadError("--report requires --hardware")
    else:
        results = run_checks(config)
    failed_checks = []
    for name, result in results:
        if result.status == "fail":
            failed_checks.append(name)
        if as_json:
            print_json({"check": name, **asdict(result)})
            continue
        print(f"{result.status.upper():<6}{name:<13}{escape_unprintable(result.detail)}", flush=True)
        if result.remedy:
            print(f"{'':<19}Fix: {escape_unprintable(result.remedy)}", flush=True)
    if report_path:
        print(f"The report, which has no prints, is {escape_unprintable(str(report_path))}", file=sys.stderr)
    if failed_checks:
        exit_with_error(f"these checks failed: {', '.join(failed_checks)}")


def _confirm_instruction(instruction: str) -> bool:
    """Prompt on standard error, which keeps --json output valid. The end of input skips the check."""
    while True:
        print(f"{instruction}. Enter to continue, s to skip", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if line.strip().lower() in ("", "s"):
            return line.isspace()


def run_benchmark(
    presentation_path: Annotated[
        Path | None, typer.Argument(metavar="PATH", help="A presentation. Default: a simulated finger.")
    ] = None,
    model: ModelOption = None,
    thread_count: Annotated[int, typer.Option("--threads", min=1, max=64)] = 1,
    run_count: Annotated[int, typer.Option("--runs", min=1, max=10_000)] = 30,
    as_json: JsonFlag = False,
) -> None:
    """Report each stage's time, multiply-adds and peak memory on this machine."""
    import platform

    import cv2

    from raspireader_pad.datasets.storage import load_presentation
    from raspireader_pad.evaluation.formatting import Table
    from raspireader_pad.scoring.detector import Detector
    from raspireader_pad.setup.benchmark import simulate_benchmark_input, time_stages

    cv2.setNumThreads(thread_count)
    detector = Detector(model, thread_count)
    manifest = detector.model.manifest
    if presentation_path:
        presentation = load_presentation(presentation_path)
    else:
        presentation = simulate_benchmark_input(manifest, press=bool(manifest.press and manifest.profile))
    timings = time_stages(detector, presentation, run_count)
    conditions = {
        "model": detector.model.digest,
        "machine": platform.machine(),
        "threads": thread_count,
        "runs": run_count,
        "simulated": presentation.meta.simulated or manifest.simulated,
    }
    if as_json:
        print_json({**conditions, "stages": timings})
        return
    print(escape_unprintable(", ".join(f"{key} {str(value).lower()}" for key, value in conditions.items())))
    rows = [
        [
            timing.name,
            f"{timing.median_ms:.2f}",
            f"{timing.max_ms:.2f}",
            "-" if timing.multiply_adds is None else f"{timing.multiply_adds / 1e6:.1f}",
            f"{timing.peak_mb:.0f}",
        ]
        for timing in timings
    ]
    print_table(Table(["Stage", "Median ms", "Max ms", "Million multiply-adds", "Process peak MB"], rows))


def serve_setup_page(
    port: Annotated[
        int, typer.Option("--port", min=0, max=65535, help="The loopback port. 0 selects a free one.")
    ] = 8377,
    collection_directory: Annotated[
        Path, typer.Option("--collection", metavar="DIR", help="Where the page saves captures, on request.")
    ] = Path("captures"),
    arrangement: _ArrangementOption = None,
    disable_processing: Annotated[
        bool,
        typer.Option(
            "--no-processing",
            help="Turn off denoise, sharpening and adaptive processing in the profile. Needs a new model.",
        ),
    ] = False,
    recipe_source: Annotated[
        str | None, typer.Option("--recipe", metavar="NAME", help="For the Train step: as for train.")
    ] = None,
    config_path: ConfigOption = None,
    reader: ReaderOption = None,
    model: ModelOption = None,
    state_dir: StateDirOption = None,
) -> None:
    """Serve a page that commissions the reader, from focus to an installed model, until Ctrl-C.

    It leases the cameras from a running daemon, which returns no verdicts until the page returns them.
    """
    import waitress

    from raspireader_pad.service.captures import get_captures_directory
    from raspireader_pad.setup.model_controller import ModelController
    from raspireader_pad.setup.reader_controller import ReaderController
    from raspireader_pad.setup.review import KeptCaptures
    from raspireader_pad.setup.session import open_capture_session
    from raspireader_pad.setup.web import MAX_REQUEST_BYTES, Authenticator, create_app
    from raspireader_pad.setup.web_controller import WebController
    from raspireader_pad.training.recipes import load_recipe

    config = load_config(config_path, reader=reader, model=model, state_dir=state_dir)
    if recipe_source:
        load_recipe(recipe_source)  # report an error now, and not after the collection
    collection_directory = collection_directory.absolute()
    login = escape_unprintable(
        f"{os.environ.get('SUDO_USER') or getpass.getuser()}@{socket.gethostname()}.local"
    )
    models = ModelController(config, config_path, collection_directory, recipe_source, login)
    detector = models.get_detector() if model else models.find_detector()
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise ServiceError(
            f"cannot listen on port {port} ({error.strerror}); choose another with --port"
        ) from None
    port = listener.getsockname()[1]

    def print_link(token: str, title: str = "That link has been used. For another browser, open") -> None:
        print(f"{title}:\n  http://localhost:{port}/#{token}", flush=True)

    open_session = partial(
        open_capture_session,
        config,
        simulated_profile=detector.model.manifest.profile if detector else None,
        arrangement=arrangement,
        disable_processing=disable_processing,
    )
    with listener, closing(ReaderController(open_session)) as reader_controller:
        authenticator = Authenticator(print_link)
        kept = KeptCaptures(get_captures_directory(config.state_dir))
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        server = waitress.create_server(
            create_app(WebController(reader_controller, models, kept, collection_directory), authenticator),
            sockets=[listener],
            threads=12,  # slow requests must not delay a capture's heartbeats
            max_request_body_size=MAX_REQUEST_BYTES,
            # Larger responses are buffered on disk, and responses contain fingerprints.
            outbuf_overflow=1 << 30,
        )
        print(f"On your own computer, open a tunnel:\n  ssh -N -L {port}:127.0.0.1:{port} {login}")
        print_link(authenticator.token, "Then open this link, which works once")
        server.run()
    if models.job.is_running():
        print("Training continues. Run setup again to see its result, or to cancel it.", file=sys.stderr)


def write_calibration_target(
    output_path: Annotated[Path, typer.Argument(metavar="FILE.pdf", help="The PDF file to create.")],
) -> None:
    """Write the printable target from which a reader's geometry is measured."""
    from raspireader_pad.setup.target import render_target_pdf

    if output_path.is_file():
        raise PadError(f"{output_path} already exists; choose another name or remove it")
    write_atomically(output_path, render_target_pdf())


def calibrate_geometry(
    platen_mm: Annotated[
        tuple[float, float] | None,
        typer.Option(
            "--platen-mm",
            metavar="WIDTH LENGTH",
            help="Default: as in the profile, or the original RaspiReader's 14.7 13.6.",
        ),
    ] = None,
    ruler_mm: Annotated[
        float, typer.Option("--ruler-mm", help="The measured length of the ruler on the printed target.")
    ] = 100.0,
    swap_cameras: Annotated[bool, typer.Option("--swap", help="First swap the two cameras' roles.")] = False,
    adjust_focus: Annotated[
        bool, typer.Option("--focus", help="First sweep the focus motors again.")
    ] = False,
    arrangement: _ArrangementOption = None,
    config_path: ConfigOption = None,
    state_dir: StateDirOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure the geometry from the wet target on the platen, and save it in the reader's profile."""
    from raspireader_pad.setup.geometry import compute_platen_size
    from raspireader_pad.setup.session import open_camera_session

    platen_size = compute_platen_size(*platen_mm) if platen_mm else None
    with open_camera_session(load_config(config_path, state_dir=state_dir), arrangement) as session:
        if swap_cameras:
            session.swap_cameras()
        if adjust_focus:
            session.adjust_focus()
        measurement = session.calibrate_geometry(platen_size or session.profile.platen_size, ruler_mm)
    if as_json:
        print_json(measurement)
        return
    for view, fit in measurement.views.items():
        print(
            f"{view:<7}{fit.ppi[0]:.0f} × {fit.ppi[1]:.0f} ppi from {fit.corner_count} corners; "
            f"residual {fit.residual_px:.2f} px, maximum {fit.max_residual_px:.2f}"
            + ("; lens distortion corrected" if fit.geometry.distortion else "")
        )
    if measurement.between_views_px is not None:
        print(f"The views agree to {measurement.between_views_px:.2f} px.")
    print("Saved. Errors are in pixels at 500 ppi.")

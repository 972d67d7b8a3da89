"""The `ask` command, without Typer: loading it takes longer than the rest of the command."""

import sys
from pathlib import Path
from typing import Any, get_args

from raspireader_pad.cli.arguments import OptionTable, parse_arguments
from raspireader_pad.cli.output import escape_unprintable, exit_with_error, format_result, print_json
from raspireader_pad.config import DEFAULT_ENDPOINT
from raspireader_pad.filesystem import write_atomically
from raspireader_pad.service.messages import DEFAULT_TIMEOUT_S, MAX_QUALITY, MAX_TIMEOUT_S, Guidance
from raspireader_pad.verdict import ImageFormat, Level, Verdict

_EXIT_STATUS_BY_VERDICT = {Verdict.LIVE: 0, Verdict.SPOOF: 1, Verdict.RETRY: 3, Verdict.FAULT: 4}
# Option -> parameter of `run_ask`. `client.request_verdict` declares the same options for Typer.
_FLAGS = {"--press": "press", "--allow-simulated": "allow_simulated", "--json": "as_json"}
_OPTIONS: OptionTable = {
    "--endpoint": ("endpoint", str),
    "--level": ("level", {name: name for name in get_args(Level)}.__getitem__),
    "--timeout": ("timeout_s", lambda text: _require_range(float(text), MAX_TIMEOUT_S)),
    "--save-image": ("image_path", Path),
    "--image-format": ("image_format", {name: name for name in get_args(ImageFormat)}.__getitem__),
    "--min-quality": ("min_quality", lambda text: _require_range(int(text), MAX_QUALITY)),
    "--key": ("key", str),
    "--server-key": ("server_key", str),
}


def parse_ask_arguments(arguments: list[str]) -> dict[str, Any] | None:
    """Return the parameters of `run_ask`, or None if Typer must show help or a usage error."""
    return parse_arguments(arguments, _FLAGS, _OPTIONS)


def run_ask(
    *,
    endpoint: str = DEFAULT_ENDPOINT,
    press: bool = False,
    level: Level | None = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    image_path: Path | None = None,
    image_format: ImageFormat = "png",
    min_quality: int = 0,
    allow_simulated: bool = False,
    key: str | None = None,
    server_key: str | None = None,
    as_json: bool = False,
) -> int:
    """Request and print one verdict, and return the exit status."""
    try:
        from raspireader_pad.service.client import Client

        if image_path and image_path.is_file():
            # Before the request, so that no verdict, error or signal leaves the previous person's print.
            image_path = image_path.resolve()
            image_path.unlink()
        with Client(endpoint, allow_simulated=allow_simulated, key=key, server_key=server_key) as client:
            result = client.verify(
                timeout_s,
                press=press,
                level=level,
                on_guidance=_print_guidance if sys.stderr.isatty() else None,
                image_format=image_format,
                min_quality=min_quality,
            )
        if image_path and result.image:
            _save_image(result.image, image_path)
        if as_json:
            print_json(result.to_dict())
        else:
            print(format_result(result), flush=True)
    except KeyboardInterrupt:
        return 130
    except Exception as error:  # an uncaught exception would exit with status 1, which means `spoof`
        exit_with_error(str(error), _EXIT_STATUS_BY_VERDICT[Verdict.FAULT])
    return _EXIT_STATUS_BY_VERDICT[result.verdict]


def _require_range(value: float, maximum: float) -> float:
    if not 0 <= value <= maximum:
        raise ValueError(f"expected 0 to {maximum}, got {value}")
    return value


def _print_guidance(guidance: Guidance) -> None:
    print(escape_unprintable(guidance.prompt), file=sys.stderr)


def _save_image(image: bytes, path: Path) -> None:
    try:
        write_atomically(path, image, mode=0o600)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from error

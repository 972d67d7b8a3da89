"""The daemon's configuration schema, and TOML decoding with validation."""

import os
import re
import tomllib
from collections.abc import Container, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct, inspect

from raspireader_pad.errors import ConfigError, describe_invisible_character
from raspireader_pad.filesystem import expand_user, read_bounded
from raspireader_pad.verdict import DEFAULT_LEVEL, Level

DEFAULT_CONFIG = Path("/etc/raspireader-pad/config.toml")
DEFAULT_STATE_DIR = Path("/var/lib/raspireader-pad")
DEFAULT_ENDPOINT = "ipc:///run/raspireader-pad/request"
DEFAULT_EVENTS = "ipc:///run/raspireader-pad/events"
MAX_TOML_BYTES = 1 << 20
_PATH_KEYS = ("model", "state_dir", "server_key")

Role = Literal["kiosk", "monitor"]
_Seconds = Annotated[float, Meta(gt=0, le=86400)]
_Path = Annotated[str, Meta(min_length=1, max_length=4096, pattern=r"\A[^\x00]*\Z")]
ReaderId = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,63}\Z")]


def _get_default_reader_id() -> str:
    """Return the host name, reduced to a valid `ReaderId`."""
    return re.sub(r"[^A-Za-z0-9._-]", "", os.uname().nodename).lstrip("._-") or "reader"


class LockoutSettings(Struct, frozen=True, kw_only=True):
    after_spoofs: Annotated[int, Meta(ge=0, le=1000)] = 5  # 0 disables the lockout
    first_delay_s: _Seconds = 5.0
    longest_delay_s: _Seconds = 300.0
    forget_after_s: _Seconds = 900.0  # for each spoof


class AuditSettings(Struct, frozen=True, kw_only=True):
    max_records: Annotated[int, Meta(ge=1, le=100_000_000)] = 250_000
    required: bool = True


class CaptureSettings(Struct, frozen=True, kw_only=True):
    keep: Literal["none", "rejected", "all"] = "none"
    max_age_days: Annotated[float, Meta(gt=0, le=3650)] = 7.0
    max_megabytes: Annotated[float, Meta(gt=0, le=1e7)] = 1000.0


class ClientKey(Struct, frozen=True, kw_only=True):
    key: _Path  # a public key, or the path of its file
    role: Role = "kiosk"


class Config(Struct, frozen=True, kw_only=True):
    """The settings of `serve`. deploy/config.toml documents each key."""

    reader: _Path = "picamera"
    model: _Path | None = None
    reader_id: ReaderId = msgspec.field(default_factory=_get_default_reader_id)
    state_dir: _Path = str(DEFAULT_STATE_DIR)
    endpoint: str = DEFAULT_ENDPOINT
    events: str = DEFAULT_EVENTS
    server_key: _Path | None = None
    client_keys: tuple[str | ClientKey, ...] = ()
    model_keys: tuple[_Path, ...] = ()
    metrics: str | None = None
    allow_simulated: bool = False
    accept_model: str | None = None
    mode: Literal["request", "continuous"] = "request"
    press: Literal["on_request", "doubtful", "always"] = "on_request"
    level: Level = DEFAULT_LEVEL
    min_light_response: Annotated[float, Meta(ge=0, le=255)] = 2.0  # grey levels
    publish_images: bool = False
    threads: Annotated[int, Meta(ge=1, le=64)] = 4  # a Raspberry Pi's core count
    queue_length: Annotated[int, Meta(ge=0, le=1000)] = 16
    health_interval_s: Annotated[float, Meta(ge=0.05, le=3600)] = 5.0
    placement_delay_s: Annotated[float, Meta(ge=0, le=3600)] | None = None
    lockout: LockoutSettings = LockoutSettings()
    audit: AuditSettings = AuditSettings()
    captures: CaptureSettings = CaptureSettings()

    def __post_init__(self) -> None:
        if self.publish_images and self.mode != "continuous":
            raise ValueError(f'publish_images needs mode = "continuous", got mode = "{self.mode}"')

    def list_client_keys(self) -> list[ClientKey]:
        return [ClientKey(key=entry) if isinstance(entry, str) else entry for entry in self.client_keys]


def find_config_file(path: Path | None) -> Path | None:
    """Return `path` if given, otherwise `DEFAULT_CONFIG` if it exists."""
    return path or (DEFAULT_CONFIG if DEFAULT_CONFIG.exists() else None)


def load_config(path: Path | None = None, **options: object) -> Config:
    """Load the configuration, and override it with the `options` that are not None."""
    config_path = find_config_file(path)
    overrides = {key: value for key, value in options.items() if value is not None}
    config = msgspec.structs.replace(read_toml(config_path, Config) if config_path else Config(), **overrides)
    paths = {key: expand_user(value) for key in _PATH_KEYS if (value := getattr(config, key))}
    client_keys = tuple(
        expand_user(entry)
        if isinstance(entry, str)
        else ClientKey(key=expand_user(entry.key), role=entry.role)
        for entry in config.client_keys
    )
    model_keys = tuple(map(expand_user, config.model_keys))
    return msgspec.structs.replace(config, client_keys=client_keys, model_keys=model_keys, **paths)


def read_toml[T](path: Path, schema: type[T]) -> T:
    """Decode a TOML file as `schema`. The error for an unknown key or choice suggests the closest match."""
    try:
        table = _parse_toml(read_bounded(path, MAX_TOML_BYTES).decode("utf-8-sig"))
        if message := next(_find_name_errors(table, inspect.type_info(schema), ""), None):
            raise ValueError(message)
        return msgspec.convert(table, schema)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: not UTF-8 text (invalid byte at offset {error.start})") from error
    except RecursionError as error:
        raise ConfigError(f"{path}: nested too deeply") from error
    except (ValueError, msgspec.ValidationError) as error:
        raise ConfigError(f"{path}: {str(error).replace('`$.', '`')}") from error


def _parse_toml(text: str) -> dict[str, object]:
    """Parse `text`. A syntax error quotes the offending line."""
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        line_match = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(line_match[1]) - 1] if line_match else text.rstrip().split("\n")[-1]
        message = f"{error}: {line.strip()[:80]!a}"
        if hint := describe_invisible_character(line):
            message += hint
        elif message.startswith("Invalid value"):
            message += '; text needs straight "quotes", and true and false are in lower case'
        raise ValueError(message) from error


def _find_name_errors(
    value: object, type_info: inspect.Type, key_path: str, outer_keys: Container[str] = ()
) -> Iterator[str]:
    """Yield a message for each unknown key and invalid literal in `value`, recursively."""
    match value, type_info:
        case dict(table), inspect.StructType(fields=fields):
            field_types = {field.encode_name: field.type for field in fields}
            for key, item in table.items():
                item_path = f"{key_path}.{key}" if key_path else key
                if key in field_types:
                    yield from _find_name_errors(item, field_types[key], item_path, outer_keys or field_types)
                elif key in outer_keys:
                    yield f"{key!r} does not belong under [{key_path}]; move it above the first [section]"
                else:
                    yield f"unknown key {item_path!r}; {_format_suggestion(key, list(field_types))}"
        case dict(table), inspect.DictType(key_type=key_type, value_type=value_type):
            for key, item in table.items():
                yield from _find_name_errors(key, key_type, f"a name under {key_path}")
                yield from _find_name_errors(item, value_type, f"{key_path}.{key}", outer_keys)
        case list(items), inspect.CollectionType(item_type=item_type):
            for item in items:
                yield from _find_name_errors(item, item_type, key_path)
        case str(text), inspect.LiteralType(values=choices) if text not in choices:
            yield f"{key_path} cannot be {text!r}; {_format_suggestion(text, list(map(str, choices)))}"
        case _, inspect.UnionType(types=member_types):
            # msgspec allows one member type per TOML type, so at most one of them matches.
            for member_type in member_types:
                yield from _find_name_errors(value, member_type, key_path)


def _format_suggestion(invalid_name: str, valid_names: list[str]) -> str:
    matches = get_close_matches(invalid_name.lower(), valid_names, n=1)
    return f"did you mean {matches[0]!r}?" if matches else f"choose from {', '.join(valid_names)}"

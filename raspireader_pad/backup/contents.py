"""The backup format, and the validation of an unpacked backup.

A backup is a ZIP archive. `backup.json` lists the SHA-256 of every other entry. Entries under `state/` belong
in the state directory, and those under `config/` beside the configuration file.
"""

import hashlib
import re
import sqlite3
from collections.abc import Callable
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from raspireader_pad.config import ClientKey, Config, ReaderId, load_config
from raspireader_pad.errors import PadError
from raspireader_pad.readers.configuration import get_profile_path, read_profile
from raspireader_pad.scoring.model import Model
from raspireader_pad.scoring.signatures import load_verification_key
from raspireader_pad.scoring.store import DIRECTORY_NAME_PATTERN
from raspireader_pad.service.audit import DATABASE_FILE_NAME
from raspireader_pad.service.authentication import load_client_roles, load_key_pair
from raspireader_pad.service.drift import BASELINE_FILE_NAME, SAMPLES_FILE_NAME
from raspireader_pad.service.resources import load_trusted_detector

# These values are a stored format.
FORMAT_VERSION = 1
MANIFEST_NAME = "backup.json"
CONFIG_NAME = "config/config.toml"
CONFIGURED_MODEL_NAME = "state/configured-model"
PLAIN_STATE_FILE_NAMES = (get_profile_path("").name, BASELINE_FILE_NAME, SAMPLES_FILE_NAME)
KEY_SUFFIXES = (".key", ".key_secret", ".pub", ".pem")

_FILE_NAME_PATTERN = r"[^/\x00.][^/\x00]{0,254}"
# `restore` runs as root, so it writes no other path, whatever the archive contains.
ENTRY_NAME_PATTERN = re.compile(
    "|".join(
        (
            re.escape(CONFIG_NAME),
            *(re.escape(f"state/{name}") for name in (*PLAIN_STATE_FILE_NAMES, DATABASE_FILE_NAME)),
            f"(state/models/{DIRECTORY_NAME_PATTERN.pattern}|{CONFIGURED_MODEL_NAME})/{_FILE_NAME_PATTERN}",
            f"(state|config)/{_FILE_NAME_PATTERN}({'|'.join(map(re.escape, KEY_SUFFIXES))})",
        )
    )
)


class BackupManifest(Struct, kw_only=True):
    format: int = FORMAT_VERSION
    created_at: datetime
    reader_id: ReaderId
    state_dir: str
    current_model: str | None = None  # the name of a directory under state/models
    install_times: dict[str, Annotated[int, Meta(ge=0, lt=2**33)]] = {}  # Unix times, by such a name
    names_by_path: dict[str, str] = {}  # the entry of each key file and model that the configuration names
    checksums: dict[str, str] = {}


def compute_file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def relocate_paths(config: Config, manifest: BackupManifest, get_path: Callable[[str], Path]) -> Config:
    """Return `config` with each backed-up path replaced by `get_path` of its entry's name."""

    def relocate(value: str) -> str:
        return str(get_path(name)) if (name := manifest.names_by_path.get(value)) else value

    return replace(
        config,
        state_dir=str(get_path("state")),
        model=config.model and relocate(config.model),
        server_key=config.server_key and relocate(config.server_key),
        model_keys=tuple(map(relocate, config.model_keys)),
        client_keys=tuple(
            replace(entry, key=relocate(entry.key)) if isinstance(entry, ClientKey) else relocate(entry)
            for entry in config.client_keys
        ),
    )


def validate_contents(root: Path, manifest: BackupManifest) -> str | None:
    """Load each part of the backup unpacked in `root`. Return the digest of the model that it would serve."""
    config = relocate_paths(read_backed_up_config(root), manifest, root.joinpath)
    if config.server_key:
        load_key_pair(config.server_key)
    load_client_roles(config)
    for path in config.model_keys:
        load_verification_key(path)
    if (profile_path := get_profile_path(config.state_dir)).exists():
        read_profile(profile_path)
    if (database_path := root / "state" / DATABASE_FILE_NAME).exists():
        _validate_database(database_path)
    for name in manifest.install_times:
        Model.read(root / "state/models" / name)
    model = config.model or (manifest.current_model and str(root / "state/models" / manifest.current_model))
    return load_trusted_detector(replace(config, model=model)).model.digest if model else None


def read_backed_up_config(root: Path) -> Config:
    return load_config(root / CONFIG_NAME) if (root / CONFIG_NAME).exists() else Config()


def _validate_database(path: Path) -> None:
    try:
        with closing(sqlite3.connect(path)) as database:
            report = database.execute("PRAGMA integrity_check(1)").fetchone()[0]
    except sqlite3.Error as error:
        report = str(error)
    if report != "ok":
        raise PadError(f"the audit trail is damaged: {report}")

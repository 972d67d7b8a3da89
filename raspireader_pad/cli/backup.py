"""The `backup` and `restore` commands."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from raspireader_pad.cli.options import ConfigOption, JsonFlag, StateDirOption
from raspireader_pad.cli.output import escape_unprintable, print_json

log = logging.getLogger(__name__)

_GEOMETRY_ADVICE = (
    "Check the geometry before this reader serves: the profile holds only if no camera, lens or prism has"
    " moved. Start the service and run `raspireader-pad doctor`; if any has moved, run"
    " `raspireader-pad setup` and calibrate."
)
_ArchiveArgument = Annotated[Path, typer.Argument(metavar="PATH", help="The backup, a ZIP archive.")]


def back_up_reader(
    archive_path: _ArchiveArgument,
    config_path: ConfigOption = None,
    state_dir: StateDirOption = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace PATH if it exists.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Save the profile, models, configuration, keys, baselines and audit trail. The daemon may be running."""
    from raspireader_pad.backup.creation import create_backup

    manifest = create_backup(archive_path, config_path, state_dir, overwrite=overwrite)
    if as_json:
        print_json(
            {"path": str(archive_path), "reader_id": manifest.reader_id, "files": list(manifest.checksums)}
        )
    else:
        print(escape_unprintable(f"Backed up {manifest.reader_id} to {archive_path}."))
        print("It has no prints, but holds the audit trail and any secret keys unencrypted: keep it private.")


def restore_reader(
    archive_path: _ArchiveArgument,
    config_path: ConfigOption = None,
    state_dir: StateDirOption = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace existing data, which moves to before-restore-*.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Verify a backup and restore it. The daemon must be stopped."""
    from raspireader_pad.backup.restoration import restore_backup

    restoration = restore_backup(archive_path, config_path, state_dir, overwrite=overwrite)
    if as_json:
        print_json(restoration)
        log.warning(_GEOMETRY_ADVICE)
        return
    lines = [
        f"Restored {restoration.reader_id} as of {restoration.created_at:%Y-%m-%d %H:%M} UTC"
        f" to {restoration.state_dir}, with model {restoration.model or '(none)'}.",
        *(f"The replaced files are in {directory}" for directory in restoration.replaced),
        _GEOMETRY_ADVICE,
    ]
    print("\n".join(map(escape_unprintable, lines)))

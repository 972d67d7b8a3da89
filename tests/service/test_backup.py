"""A reader that is restored from its backup gives the same scores, and continues its audit trail."""

import errno
import hashlib
import json
import os
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted_daemon import ScriptedReader
from support.reader import wait_until
from tiny_model import LIVE_FINGERS, SPOOF_FINGERS

from raspireader_pad.backup.creation import create_backup
from raspireader_pad.backup.restoration import restore_backup
from raspireader_pad.config import load_config
from raspireader_pad.errors import PadError
from raspireader_pad.profile import reference_profile
from raspireader_pad.readers.configuration import write_profile
from raspireader_pad.scoring.model import Model
from raspireader_pad.scoring.signatures import create_signing_key, write_signature
from raspireader_pad.scoring.store import ModelStore
from raspireader_pad.service import resources
from raspireader_pad.service.audit import read_audit_records, read_change_records
from raspireader_pad.service.audit_database import AuditDatabase
from raspireader_pad.service.authentication import create_key_files, load_client_roles, load_key_pair
from raspireader_pad.service.model_installer import ModelInstaller

ROOT = Path(__file__).parents[2]


@pytest.fixture
def config_path(tmp_path, tiny_models, endpoint, events_endpoint):
    """The configuration of a reader with a profile, a baseline, keys and two signed models."""
    card = tmp_path / "old"
    create_key_files(card / "state/reader")
    for directory_name in "etc", "elsewhere":
        create_key_files(card / directory_name / "kiosk")
    private_key = create_signing_key(card / "etc/calibration")[1]
    write_profile(card / "state/profile.toml", reference_profile())
    (card / "state/quality-baseline.json").write_text('{"quality": {"ftir/brightness": 80}}')
    path = card / "etc/config.toml"
    path.write_text(f"""# The north door.
reader = "simulated"
state_dir = "{card}/state"
endpoint = "{endpoint}"
events = "{events_endpoint}"
server_key = "{card}/state/reader.key_secret"
client_keys = ["{card}/etc/kiosk.key", {{key = "{card}/elsewhere/kiosk.key", role = "monitor"}}]
model_keys = ["{card}/etc/calibration.pub"]

[captures]
keep = "all"
""")
    for source in tiny_models[:2]:
        directory = shutil.copytree(source, card / source.name)
        write_signature(directory, Model.read(directory).sha256, private_key)
        ModelInstaller(path, None).install_model(directory)
    return path


@pytest.fixture
def archive_path(config_path, tmp_path):
    create_backup(tmp_path / "reader.zip", config_path, None)
    return tmp_path / "reader.zip"


@pytest.fixture
def new_card(tmp_path):
    """`restore` restores an archive to an empty directory."""
    card = SimpleNamespace(
        root=tmp_path / "new", config=tmp_path / "new/etc/pad.toml", state=tmp_path / "new/state"
    )
    card.root.mkdir()
    card.restore = lambda path, **options: restore_backup(path, card.config, str(card.state), **options)
    return card


@pytest.fixture
def run_reader(run_daemon, monkeypatch):
    monkeypatch.setattr(resources, "create_reader", lambda config, profile: ScriptedReader())
    return lambda path: run_daemon(**msgspec.structs.asdict(load_config(path)))


def read_files(directory):
    paths = filter(Path.is_file, directory.rglob("*"))
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths if path.suffix != ".lock"}


def rewrite_archive(path, changes, *, update_checksums=True, **manifest_fields):
    """Write a copy in which each name in `changes` has that content, or is absent if it is None."""
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()} | changes
    manifest = json.loads(entries.pop("backup.json")) | manifest_fields
    entries = {name: content for name, content in entries.items() if content is not None}
    if update_checksums:
        manifest["checksums"] = {
            name: hashlib.sha256(content).hexdigest() for name, content in entries.items()
        }
    with zipfile.ZipFile(path.with_name("changed.zip"), "w") as archive:
        for name, content in (entries | {"backup.json": json.dumps(manifest)}).items():
            archive.writestr(name, content)
    return path.with_name("changed.zip")


def test_restored_reader_gives_same_scores_and_continues_audit_trail(
    config_path, run_reader, connect_socket, new_card, tmp_path, cli
):
    def request_scores():
        client = connect_socket()
        replies = map(client.run_scenario, (*LIVE_FINGERS[:3], *SPOOF_FINGERS[:2]))
        return [(reply["verdict"], reply["score"], reply["model"], reply["reader_id"]) for reply in replies]

    old_config, archive_path = load_config(config_path), tmp_path / "reader.zip"
    old_state = Path(old_config.state_dir)
    with run_reader(config_path):
        expected_scores = request_scores()
        wait_until(lambda: list(old_state.glob("captures/*-live/*.png")))
        cli("backup", archive_path, "--config", config_path)
    old_records, old_files = list(read_audit_records(old_state)), read_files(old_state)
    old_roles, old_key_pair = load_client_roles(old_config), load_key_pair(old_config.server_key)
    old_models = [
        (model.digest, model.role, model.installed_at) for model in ModelStore(old_state).list_models()
    ]
    shutil.rmtree(tmp_path / "old")
    assert archive_path.stat().st_mode & 0o777 == 0o600

    process = cli("restore", archive_path, "--config", new_card.config, "--state-dir", new_card.state)
    assert "Check the geometry" in process.stdout
    files = read_files(new_card.root)
    assert not any("captures" in name or b"\x89PNG" in content for name, content in files.items())
    for name in "profile.toml", "quality-baseline.json", "reader.key":
        assert files[f"state/{name}"] == old_files[name]
    for name in "state/reader.key_secret", "etc/calibration.pem", "state/audit.sqlite3":
        assert (new_card.root / name).stat().st_mode & 0o777 == 0o600
    assert new_card.config.read_text().startswith("# The north door.")
    config = load_config(new_card.config)
    assert (load_client_roles(config), load_key_pair(config.server_key)) == (old_roles, old_key_pair)
    models = ModelStore(new_card.state).list_models()
    assert [(model.digest, model.role, model.installed_at) for model in models] == old_models
    with run_reader(new_card.config):
        assert request_scores() == expected_scores
    records = list(read_audit_records(new_card.state))
    assert (records[:5], [record.record for record in records]) == (old_records, list(range(1, 11)))
    assert [change.event for change in read_change_records(new_card.state)] == ["start", "restore", "start"]
    assert ModelInstaller(new_card.config, None).roll_back_model().digest == old_models[1][0]


def test_backup_during_verdicts_is_consistent_and_fails_none(
    config_path, run_reader, connect_socket, new_card, tmp_path, cli
):
    with run_reader(config_path), ThreadPoolExecutor(1) as executor:
        client = connect_socket()
        client.fetch_reply()
        backup_future = executor.submit(cli, "backup", tmp_path / "reader.zip", "--config", config_path)
        while not backup_future.done():
            assert client.fetch_reply()["verdict"] == "live"
        backup_future.result()
        with pytest.raises(PadError, match="a daemon is running"):
            restore_backup(tmp_path / "reader.zip", config_path, None, overwrite=True)
    new_card.restore(tmp_path / "reader.zip")
    records = list(read_audit_records(new_card.state))
    assert records == list(read_audit_records(tmp_path / "old/state"))[: max(1, len(records))]


def test_new_installation_needs_no_overwrite_and_keeps_reader_id(archive_path, new_card, monkeypatch):
    expected_id = os.uname().nodename
    new_card.config.parent.mkdir()
    new_card.state.mkdir()
    shutil.copy(ROOT / "deploy/config.toml", new_card.config)
    database = AuditDatabase(new_card.state)
    database.open_connection()
    database.close()
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(nodename="another-host"))
    new_card.restore(archive_path)
    config = load_config(new_card.config)
    assert (config.reader_id, config.captures.keep) == (expected_id, "all")


def test_existing_data_is_replaced_only_when_asked_and_is_kept(archive_path, config_path, new_card):
    with pytest.raises(PadError, match="already exists"):
        create_backup(archive_path, config_path, None)
    new_card.state.mkdir()
    for name in "profile.toml", "drift.json", "audit.sqlite3":
        (new_card.state / name).write_text("existing")
    files = read_files(new_card.root)
    with pytest.raises(PadError, match=r"audit\.sqlite3.*drift\.json.*profile\.toml; pass --overwrite"):
        new_card.restore(archive_path)
    assert read_files(new_card.root) == files
    [aside_directory] = new_card.restore(archive_path, overwrite=True).replaced
    assert {f"state/{name}": content for name, content in read_files(Path(aside_directory)).items()} == files
    assert not (new_card.state / "drift.json").exists()


def test_failure_while_moving_files_is_undone(archive_path, new_card, monkeypatch):
    def move_unless_profile(source, destination, move=shutil.move):
        if destination == new_card.state / "profile.toml" and ".partial" in str(source):
            raise OSError(errno.ENOSPC, "No space left on device")
        return move(source, destination)

    new_card.restore(archive_path)
    files = read_files(new_card.root)
    monkeypatch.setattr(shutil, "move", move_unless_profile)
    with pytest.raises(OSError, match="No space"):
        new_card.restore(archive_path, overwrite=True)
    assert read_files(new_card.root) == files


@pytest.mark.parametrize(
    ("changes", "options", "expected_error"),
    [
        ({"state/profile.toml": b"x"}, {"update_checksums": False}, "does not match its checksum"),
        ({"state/profile.toml": None}, {"update_checksums": False}, "only one of"),
        ({"state/profile.toml": b"x"}, {}, "state/profile.toml: Expected"),
        ({"state/audit.sqlite3": b"x" * 4096}, {}, "audit trail is damaged"),
        ({"state/reader.key_secret": b"x"}, {}, "not a key file"),
        ({"config/calibration.pub": None}, {}, "is missing"),
        ({"config/config.toml": b"thraeds = 1"}, {}, "unknown key"),
        ({"../outside.key": b"x"}, {}, "unexpected entry"),
        ({"state/models/1-after-0-aa/../../x": b"x"}, {}, "unexpected entry"),
        ({"config/.profile": b"x"}, {}, "unexpected entry"),
        ({}, {"current_model": "../.."}, "models differ"),
        ({}, {"format": 2}, "backup format 2"),
    ],
)
def test_invalid_backup_changes_nothing(archive_path, new_card, changes, options, expected_error):
    with pytest.raises(PadError, match=expected_error):
        new_card.restore(rewrite_archive(archive_path, changes, **options), overwrite=True)
    assert not list(new_card.root.iterdir())


def test_corrupt_archive_is_refused_or_restores_exactly(archive_path, new_card):
    original = archive_path.read_bytes()
    new_card.restore(archive_path)
    expected_files = read_files(new_card.state / "models")

    @given(st.integers(0, len(original) - 1), st.integers(1, 255), st.booleans())
    def check_restore(index, mask, is_truncated):
        shutil.rmtree(new_card.root)
        new_card.root.mkdir()
        remainder = b"" if is_truncated else original[index + 1 :]
        archive_path.write_bytes(original[:index] + bytes([original[index] ^ mask]) + remainder)
        try:
            new_card.restore(archive_path)
        except PadError:
            assert not list(new_card.root.iterdir())
        else:
            assert read_files(new_card.state / "models") == expected_files

    check_restore()


def test_corrupt_previous_model_is_left_out_but_corrupt_current_model_fails(config_path, tmp_path):
    current, previous = (Path(model.path) for model in ModelStore(tmp_path / "old/state").list_models())
    (previous / "manifest.json").write_text("")
    assert list(create_backup(tmp_path / "first.zip", config_path, None).install_times) == [current.name]
    (current / "manifest.json").write_text("")
    with pytest.raises(PadError, match="checksum"):
        create_backup(tmp_path / "second.zip", config_path, None)
    assert not (tmp_path / "second.zip").exists()


def test_first_release_state_and_models_outside_the_store_are_restored(tmp_path, new_card, tiny_models):
    old_state = shutil.copytree(ROOT / "tests/compatibility/version_1", tmp_path / "old")
    (tmp_path / "config.toml").write_text(f'model = "{tiny_models[0]}"')
    create_backup(tmp_path / "reader.zip", tmp_path / "config.toml", str(old_state))
    new_card.restore(tmp_path / "reader.zip")
    assert list(read_audit_records(new_card.state)) == list(read_audit_records(old_state))
    assert Model.read(new_card.state / "model").sha256 == Model.read(old_state / "model").sha256
    configured_model = Path(load_config(new_card.config).model)
    assert (configured_model.parent, read_files(configured_model)) == (
        new_card.state,
        read_files(tiny_models[0]),
    )

"""With `model_keys`, only a model that one of those keys signed installs or loads."""

import hashlib
import json
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from tiny_model import write_model

from raspireader_pad import Detector, config
from raspireader_pad.config import Config
from raspireader_pad.errors import ConfigError, ModelError, ServiceError
from raspireader_pad.scoring.model import Model, require_signature
from raspireader_pad.scoring.signatures import create_signing_key, list_signature_files, write_signature
from raspireader_pad.service.control import ControlCommand, send_command
from raspireader_pad.service.model_installer import ModelInstaller
from raspireader_pad.service.resources import load_detector


@pytest.fixture
def public_key(tmp_path):
    return create_signing_key(tmp_path / "fleet")[0]


@pytest.fixture
def config_path(tmp_path, state_dir, public_key):
    path = tmp_path / "config.toml"
    path.write_text(f'reader = "simulated"\nstate_dir = "{state_dir}"\nmodel_keys = ["{public_key}"]\n')
    return path


def sign_model(directory, public_key):
    write_signature(directory, Model.read(directory).sha256, public_key.with_suffix(".pem"))
    return directory


def loosen_threshold(directory):
    """Edit the manifest, and update its checksum."""
    manifest_path, checksum_path = directory / "manifest.json", directory / "SHA256SUMS"
    old_content = manifest_path.read_bytes()
    manifest_path.write_text(json.dumps(json.loads(old_content) | {"threshold": 0.99}))
    old, new = (hashlib.sha256(content).hexdigest() for content in (old_content, manifest_path.read_bytes()))
    checksum_path.write_text(checksum_path.read_text().replace(old, new))


def test_commands_sign_the_full_digest_and_openssl_agrees(cli, tmp_path):
    directory = write_model(tmp_path / "model")
    digest = Model.read(directory).digest
    key_id = json.loads(cli("model", "keygen", tmp_path / "a.b", "--json", umask=0o077).stdout)["key_id"]
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("a.b.pem", "a.b.pub")] == [0o600, 0o644]
    signed = json.loads(cli("model", "sign", directory, "--key", tmp_path / "a.b.pem", "--json").stdout)
    sha256 = hashlib.sha256((directory / "SHA256SUMS").read_bytes()).hexdigest()
    assert signed == {"digest": digest, "sha256": sha256, "key_id": key_id}
    (tmp_path / "message").write_text(f"raspireader-pad model {sha256}")
    command = f"openssl pkeyutl -verify -pubin -inkey a.b.pub -rawin -in message -sigfile model/{key_id}.sig"
    assert subprocess.run(command.split(), cwd=tmp_path, capture_output=True).returncode == 0
    with pytest.raises(ConfigError, match="already exists"):
        create_signing_key(tmp_path / "a.b")


def test_unsigned_foreign_and_edited_models_are_not_installed(config_path, public_key, tmp_path, state_dir):
    installer, directory = ModelInstaller(config_path, None), write_model(tmp_path / "model")
    with pytest.raises(ModelError, match="is not signed"):
        installer.install_model(directory)
    with pytest.raises(ModelError, match="signed only by"):
        installer.install_model(sign_model(directory, create_signing_key(tmp_path / "other")[0]))
    assert not (state_dir / "model").exists()
    digest = installer.install_model(sign_model(directory, public_key)).digest
    loosen_threshold(directory)
    assert Model.read(directory).manifest.threshold == 0.99
    with pytest.raises(ModelError, match="changed after signing"):
        installer.install_model(directory)
    assert load_detector(config.load_config(config_path)).model.digest == digest


def test_model_edited_after_installation_does_not_load(
    config_path, public_key, tmp_path, state_dir, monkeypatch, cli
):
    ModelInstaller(config_path, None).install_model(sign_model(write_model(tmp_path / "model"), public_key))
    loosen_threshold(state_dir / "model")
    monkeypatch.setattr(config, "DEFAULT_CONFIG", config_path)
    with pytest.raises(ModelError, match="changed after signing"):
        load_detector(config.load_config())
    with pytest.raises(ModelError, match="changed after signing"):
        Detector()  # as `calibrate` does, whose output the reader would sign
    assert "not authenticated" in cli("model", "inspect", "--config", config_path).stderr


def test_running_daemon_enforces_keys_on_reload_install_and_rollback(
    start_tiny_daemon, public_key, tmp_path, state_dir
):
    installer = ModelInstaller(None, str(state_dir))
    unsigned, current = (write_model(tmp_path / str(variant), variant) for variant in range(2))
    for directory in unsigned, current:
        installer.install_model(directory)
    daemon = start_tiny_daemon(
        model=None, update_config=lambda old: replace(old, model_keys=(str(public_key),))
    )
    with pytest.raises(ServiceError, match="is not signed"):
        send_command(state_dir, ControlCommand("reload"))
    installer.install_model(sign_model(current, public_key))  # the same digest gains a signature
    send_command(state_dir, ControlCommand("reload"))
    for change_model in installer.roll_back_model, lambda: installer.install_model(unsigned):
        with pytest.raises(ServiceError, match="is not signed"):
            change_model()
    assert daemon.get_status().model == Model.read(current).digest


def test_any_changed_signature_is_rejected(public_key, tmp_path):
    directory = sign_model(write_model(tmp_path / "model"), public_key)
    [signature_path] = list_signature_files(directory)
    signature = signature_path.read_bytes()

    @given(st.integers(0, 64), st.binary(max_size=3), st.integers(0, 3))
    def check_signature(index, inserted, removed_count):
        signature_path.write_bytes(
            content := signature[:index] + inserted + signature[index + removed_count :]
        )
        if content == signature:
            require_signature(directory, [str(public_key)])
        else:
            with pytest.raises(ModelError, match="does not match its signature"):
                require_signature(directory, [str(public_key)])

    check_signature()


def test_wrong_key_files_are_named(public_key, tmp_path):
    directory = write_model(tmp_path / "model")
    with pytest.raises(ConfigError, match=r"fleet\.pub is not an unencrypted Ed25519 private key"):
        write_signature(directory, "0" * 64, public_key)
    with pytest.raises(ConfigError, match=r"fleet\.pem is not an Ed25519 public key"):
        load_detector(Config(model=str(directory), model_keys=(str(public_key.with_suffix(".pem")),)))
    shutil.move(public_key, tmp_path / "moved")
    with pytest.raises(ConfigError, match="cannot read the key"):
        require_signature(directory, [str(public_key)])


def test_daemon_without_model_keys_does_not_import_cryptography(public_key, tmp_path):
    directory = sign_model(write_model(tmp_path / "model"), public_key)
    script = f"""
import sys
from raspireader_pad.service.lifecycle import Config, load_detector
load_detector(Config(reader="simulated", model="{directory}"))
print("cryptography" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"

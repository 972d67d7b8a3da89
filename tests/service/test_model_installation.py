import dataclasses
import json
import os
import shutil
import threading

import pytest
from msgspec.structs import replace
from scripted_daemon import NO_FINGER, ScriptedReader, encode_scenario_timeout

from raspireader_pad.config import Config
from raspireader_pad.errors import ModelError, ServiceError
from raspireader_pad.profile import reference_profile
from raspireader_pad.readers.configuration import get_profile_path, write_profile
from raspireader_pad.scoring.model import Model, locate_model
from raspireader_pad.scoring.store import MAX_RETAINED_MODELS, ModelStore
from raspireader_pad.service.model_installer import ModelInstaller
from raspireader_pad.service.model_validation import validate_compatibility


def skip_validation(directory):
    """A `ModelStore` validator that accepts every model."""


@pytest.fixture
def store(state_dir):
    return ModelStore(state_dir)


@pytest.fixture
def digests(tiny_models):
    return [Model.read(model).digest for model in tiny_models]


@pytest.fixture
def installer(state_dir):
    return ModelInstaller(None, str(state_dir))


def test_rollback_follows_serving_history(store, state_dir, tiny_models, digests):
    for model in tiny_models[0], tiny_models[1], tiny_models[1]:
        store.install(model, skip_validation)
    assert store.rollback(skip_validation) == digests[0]
    assert [(entry.digest, entry.role) for entry in store.list_models()] == [
        (digests[0], "current"),
        (digests[1], "withdrawn"),
    ]
    store.install(tiny_models[2], skip_validation)
    assert store.rollback(skip_validation) == Model.read(state_dir / "model").digest == digests[0]
    with pytest.raises(ModelError, match="no earlier model"):
        store.rollback(skip_validation)


def test_store_prunes_old_models_and_sets_modes_regardless_of_umask(store, state_dir, tiny_models):
    state_dir.mkdir()
    previous_umask = os.umask(0o077)
    try:
        for index in range(MAX_RETAINED_MODELS + 3):
            store.install(tiny_models[index % 3], skip_validation)
    finally:
        os.umask(previous_umask)
    assert len(list((state_dir / "models").iterdir())) == len(store.list_models()) == MAX_RETAINED_MODELS
    assert {path.stat().st_mode & 0o777 for path in state_dir.rglob("*")} == {0o755, 0o644}


def test_reinstall_repairs_corrupt_model(store, state_dir, tiny_models, digests):
    store.install(tiny_models[0], skip_validation)
    (state_dir / "model/brightness.onnx").write_bytes(b"corrupt")
    store.install(tiny_models[0], skip_validation)
    assert Model.read(state_dir / "model").digest == digests[0]


def test_invalid_model_leaves_store_unchanged(installer, store, state_dir, tiny_models, tmp_path):
    def copy_model(name, **manifest_overrides):
        model = Model.read(tiny_models[1])
        manifest = replace(model.manifest, **manifest_overrides)
        dataclasses.replace(model, manifest=manifest).write(tmp_path / name)
        return tmp_path / name

    installer.install_model(tiny_models[0])
    initial_models = store.list_models()
    corrupt_directory = shutil.copytree(tiny_models[1], tmp_path / "damaged")
    (corrupt_directory / "brightness.onnx").write_bytes(b"corrupt")
    member = Model.read(tiny_models[1]).manifest.members[0]
    for source, expected_error in [
        (corrupt_directory, "checksum"),
        (copy_model("newer", format=99), "format 99"),
        (copy_model("wrong-logit", members=[replace(member, test_logit=0)]), "test vector"),
        (copy_model("tiny-std", members=[replace(member, live_std=1e-320)]), "no finite"),
        (copy_model("strict", threshold=1e-320), "no finite|threshold"),
        (tmp_path / "absent", "no model directory"),
    ]:
        with pytest.raises(ModelError, match=expected_error):
            installer.install_model(source)
    assert store.list_models() == initial_models
    assert len(list((state_dir / "models").iterdir())) == 1


def test_model_must_be_compatible_with_reader_profile(state_dir, tiny_models):
    demo_manifest, config = Model.read(locate_model("demo")).manifest, Config(state_dir=str(state_dir))
    write_profile(get_profile_path(state_dir), demo_manifest.profile)
    validate_compatibility(config, demo_manifest)
    with pytest.raises(ModelError, match=r"incompatible.*needs these views"):
        validate_compatibility(config, Model.read(tiny_models[0]).manifest)
    write_profile(get_profile_path(state_dir), reference_profile(demo_manifest.profile.ppi * 1.5))
    with pytest.raises(ModelError, match=r"incompatible.*ppi"):
        validate_compatibility(config, demo_manifest)


def test_daemon_waits_for_first_model(start_tiny_daemon, installer, connect_socket, tiny_models, digests):
    start_tiny_daemon(model=None, wait_for_model=True)
    client = connect_socket()
    assert "no model is installed" in client.fetch_reply("status")["detail"]
    assert client.fetch_reply()["reason"] == "no_model"
    assert installer.install_model(tiny_models[0]).serving == digests[0]
    assert client.fetch_reply()["verdict"] == "live"


def test_pending_request_survives_model_switch_and_uses_new_model(
    start_tiny_daemon, installer, connect_socket, tiny_models, digests
):
    is_waiting, finger_placed = threading.Event(), threading.Event()

    class BlockingReader(ScriptedReader):
        def capture_presentation(self, request):
            is_waiting.set()
            assert finger_placed.wait(60)
            return super().capture_presentation(request)

    installer.install_model(tiny_models[0])
    start_tiny_daemon(BlockingReader(), model=None)
    client = connect_socket()
    client.send_request(id="pending")
    assert is_waiting.wait(60)
    installer.install_model(tiny_models[1])
    finger_placed.set()
    reply = client.receive_reply()
    assert (reply["id"], reply["verdict"], reply["model"]) == ("pending", "live", digests[1])
    client.send_request(timeout_ms=1000 * encode_scenario_timeout(NO_FINGER))
    assert installer.roll_back_model().serving == digests[0]
    assert client.fetch_reply("cancel")["reason"] == "cancelled"


def test_daemon_detects_install_without_notification(
    start_tiny_daemon, store, connect_socket, tiny_models, digests
):
    store.install(tiny_models[0], skip_validation)
    start_tiny_daemon(model=None)
    store.install(tiny_models[1], skip_validation)
    connect_socket().wait_for_status(model=digests[1])


def test_running_daemon_rejects_incompatible_model(start_with_reader, installer, state_dir, tiny_models):
    installer.install_model(locate_model("demo"))
    start_with_reader(ScriptedReader(), model=None, press="always")
    with pytest.raises(ServiceError, match="press member"):
        installer.install_model(tiny_models[0])
    assert Model.read(state_dir / "model").manifest.press


def test_model_commands_install_roll_back_and_list(cli, state_dir, tiny_models, digests, store, tmp_path):
    (tmp_path / "cameras.toml").write_text(f'state_dir = "{state_dir}"')
    process = cli("model", "install", tiny_models[1], "--config", tmp_path / "cameras.toml", status=1)
    assert "simulated" in process.stderr
    store.install(tiny_models[0], skip_validation)
    assert digests[1] in cli("model", "install", tiny_models[1], "--state-dir", state_dir).stdout
    assert digests[0] in cli("model", "rollback", "--state-dir", state_dir).stdout
    entries = map(json.loads, cli("model", "list", "--state-dir", state_dir, "--json").stdout.splitlines())
    assert [entry["digest"] for entry in entries] == digests[:2]

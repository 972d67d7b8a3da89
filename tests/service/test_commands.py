import json
import os
import re
import signal
from pathlib import Path

import pytest
import zmq
from typer.main import get_command

from raspireader_pad.cli import build_app
from raspireader_pad.verdict import Reason

# The released interface: each command path and its options. Entries may be added, but never removed.
RELEASED_OPTIONS_BY_COMMAND = {
    "": "--version",
    "demo": "--json",
    "serve": ("--config --reader --model --endpoint --events --state-dir --allow-simulated --wait-for-model"),
    "reload": "--config --state-dir",
    "ask": (
        "--endpoint --press --level --timeout --save-image --image-format --min-quality "
        "--allow-simulated --key --server-key --json"
    ),
    "watch": "--events --count --key --server-key --json",
    "status": "--endpoint --key --server-key --json",
    "audit": "--config --state-dir --last --since --id --changes --csv --json",
    "keys": "--json",
    "schema": "",
    "replay": "--model --json --explain --compare",
    "simulate": "--subjects --seed --ppi --press",
    "train": "--out --recipe --seed --json",
    "evaluate": "--model --scores --threshold --fdr --json --report",
    "experiment": "--out --recipe --seed --fdr --site --test --with-prints --descriptor --classifier --json",
    "doctor": "--config --reader --model --state-dir --json",
    "bench": "--model --threads --runs --json",
    "setup": "--port --collection --arrangement --config --reader --model --state-dir",
    "target": "",
    "geometry": "--platen-mm --ruler-mm --swap --arrangement --config --state-dir --json",
    "collect": (
        "--people --person --fingers --impressions --materials --press --no-press --bound "
        "--ppi --config --reader --state-dir --json"
    ),
    "export": "",
    "erase": "--person --everyone",
    "calibrate": "--out --model --bpcer --json",
    "model": "",
    "model inspect": "--config --state-dir --json",
    "model install": "--config --state-dir --json",
    "model rollback": "--config --state-dir --json",
    "model list": "--config --state-dir --json",
}


@pytest.fixture
def run_ask(cli, endpoint):
    return lambda *arguments, **options: cli("ask", "--endpoint", endpoint, *arguments, **options)


def test_released_commands_and_options_exist():
    root_command = get_command(build_app([]))
    for command_path, expected_options in RELEASED_OPTIONS_BY_COMMAND.items():
        command = root_command
        for name in command_path.split():
            assert name in command.commands, command_path
            command = command.commands[name]
        options = {name for parameter in command.params for name in parameter.opts + parameter.secondary_opts}
        assert set(expected_options.split()) <= options, command_path


def test_ask_saves_live_image_with_mode_600_and_imports_no_imaging_library(
    start_daemon, run_ask, samples_by_verdict, tmp_path
):
    start_daemon(reader=f"replay:{samples_by_verdict['live'].path}")
    import_trace_environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    process = run_ask(
        "--allow-simulated", "--json", "--save-image", tmp_path / "print.png", env=import_trace_environment
    )
    assert json.loads(process.stdout)["verdict"] == "live"
    assert (tmp_path / "print.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "print.png").stat().st_mode & 0o777 == 0o600
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "zmq" in imported_modules
    assert not imported_modules & {"numpy", "cv2", "onnxruntime", "PIL"}


def test_ask_exit_status_matches_outcome(start_daemon, run_ask, samples_by_verdict, tmp_path):
    (tmp_path / "print.png").write_text("the previous person's print")
    assert "cannot connect to the daemon" in run_ask("--save-image", tmp_path / "print.png", status=4).stderr
    assert not (tmp_path / "print.png").exists()
    (tmp_path / "print.png").write_text("the previous person's print")
    start_daemon(reader=f"replay:{samples_by_verdict['spoof'].path}")
    run_ask("--allow-simulated", "--save-image", tmp_path / "print.png", status=1)
    assert not (tmp_path / "print.png").exists()
    run_ask("--timeout", "-1", status=2)
    reply = json.loads(
        run_ask("--allow-simulated", "--timeout", "0", "--level", "strict", "--json", status=3).stdout
    )
    assert (reply["reason"], reply["level"]) == ("timeout", "strict")
    assert "wrong_input" in run_ask("--allow-simulated", "--press", status=4).stdout


@pytest.mark.parametrize("options", [[], ["--allow-simulated", "--save-image", "file/print.png"]])
def test_ask_exits_4_without_output_when_live_result_is_unusable(
    start_daemon, run_ask, samples_by_verdict, tmp_path, options
):
    start_daemon(reader=f"replay:{samples_by_verdict['live'].path}")
    (tmp_path / "file").touch()
    process = run_ask(*options, status=4, cwd=tmp_path)
    assert (process.stdout, process.stderr.count("\n")) == ("", 1)


def test_terminated_ask_cancels_its_request(start_daemon, spawn_cli, connect_socket, endpoint):
    start_daemon(placement_delay_s=3600)
    ask_process, observer = spawn_cli("ask", "--endpoint", endpoint, "--timeout", 600), connect_socket()
    observer.wait_for_status(pending=1)
    ask_process.terminate()
    assert ask_process.wait(60) == 128 + signal.SIGTERM
    observer.wait_for_status(pending=0)


def test_status_and_watch_report_daemon_state(
    start_daemon, cli, spawn_cli, connect_socket, endpoint, events_endpoint
):
    start_daemon()
    status = json.loads(cli("status", "--endpoint", endpoint, "--json").stdout)
    assert (status["ready"], status["reader"], status["simulated"]) == (True, "simulated", True)
    event = json.loads(cli("watch", "--events", events_endpoint, "--json", "--count", 1).stdout)
    assert (event["topic"], event["boot_id"]) == ("health", status["boot_id"])
    watch_process = spawn_cli("watch", "--events", events_endpoint)
    assert watch_process.stdout.readline().startswith("health    ready")
    connect_socket().fetch_reply(id="txn\n\x1b[2J")
    line = next(line for line in watch_process.stdout if line.startswith("verdict"))
    assert re.search(r"score .*\[simulated\]  \(request txn\\n\\x1b\[2J\)", line)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_serve_cancels_pending_requests_and_removes_sockets_on_signal(
    spawn_cli, connect_socket, model_dir, socket_directory, endpoint, tmp_path, signal_number
):
    config_path = tmp_path / "pad.toml"
    config_path.write_text(
        f'reader = "picamera"\nplacement_delay_s = 3600\nevents = "ipc://{socket_directory}/events"'
    )
    options = ["--reader", "simulated", "--model", model_dir, "--endpoint", endpoint]
    daemon_process = spawn_cli("serve", "--config", config_path, *options)
    clients = [connect_socket(zmq.REQ), connect_socket(zmq.REQ)]
    for client in clients:
        client.send_request()
    connect_socket().wait_for_status(pending=2)
    daemon_process.send_signal(signal_number)
    assert [client.receive_reply()["reason"] for client in clients] == ["cancelled"] * 2
    assert daemon_process.wait(60) == 0
    assert not any(path.is_socket() for path in socket_directory.iterdir())


def test_serve_startup_error_is_one_line_and_creates_no_sockets(
    cli, model_dir, socket_directory, endpoint, events_endpoint, tmp_path
):
    for options, expected_error in [
        (["--model", model_dir], "simulated data"),
        (["--model", model_dir, "--reader", "webcam"], "no reader 'webcam'"),
        (["--reader", "simulated", "--state-dir", tmp_path], "model"),
    ]:
        process = cli("serve", "--endpoint", endpoint, "--events", events_endpoint, *options, status=1)
        assert expected_error in process.stderr
        assert process.stderr.count("\n") == 1
    assert not any(socket_directory.iterdir())


def test_demo_prints_verdicts_and_leaves_no_files(cli, socket_directory):
    process = cli(
        "demo",
        cwd=socket_directory,
        env=os.environ | {"TMPDIR": str(socket_directory), "PYTHONPROFILEIMPORTTIME": "1"},
    )
    assert "simulation" in process.stdout
    assert re.search(r"^live finger +live ", process.stdout, re.MULTILINE)
    assert re.search(r"^spoof of .* spoof ", process.stdout, re.MULTILINE)
    has_press_member = json.loads(cli("model", "inspect", "demo", "--json").stdout)["press"] is not None
    assert bool(re.search(r"^live finger, pressed +live ", process.stdout, re.MULTILINE)) == has_press_member
    assert "torch" not in process.stderr
    assert not any(socket_directory.iterdir())


def test_manual_lists_every_reason_with_its_verdict():
    manual = (Path(__file__).parents[2] / "docs/integration.md").read_text()
    documented_pairs = re.findall(r"^\| `(live|spoof|retry|fault)` \| `(\w+)` \|", manual, re.MULTILINE)
    assert sorted(documented_pairs) == sorted((reason.verdict, reason) for reason in Reason)


def test_version_option_prints_version(cli):
    assert re.fullmatch(r"\d+\.\d+\S*\n", cli("--version").stdout)

import socket

import pytest
from msgspec import Struct

from raspireader_pad.config import Config, load_config, read_toml
from raspireader_pad.errors import ConfigError


class Step(Struct):
    epochs: int = 1


class NestedSchema(Struct):
    steps: list[Step] = []
    named: dict[str, Step] = {}
    last: Step | None = None


@pytest.fixture
def parse_toml(tmp_path):
    def parse_toml(content, schema=Config):
        (tmp_path / "pad.toml").write_bytes(content)
        return read_toml(tmp_path / "pad.toml", schema)

    return parse_toml


def test_tilde_in_paths_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/pi")
    config_path = tmp_path / "pad.toml"
    config_path.write_text('state_dir = "~/pad"\nserver_key = "~/a"\nclient_keys = ["~/b"]\nmodel = "./demo"')
    assert load_config(config_path) == Config(
        state_dir="/home/pi/pad", server_key="/home/pi/a", client_keys=("/home/pi/b",), model="./demo"
    )
    assert load_config(config_path, model="~/custom").model == "/home/pi/custom"


def test_reload_expands_tilde_in_state_dir(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert f"no daemon is running on {tmp_path}/pad" in cli("reload", "--state-dir=~/pad", status=1).stderr


def test_reader_id_defaults_to_host_name(parse_toml):
    assert parse_toml(b"").reader_id == socket.gethostname()
    assert parse_toml(b'reader_id = "north-door"').reader_id == "north-door"
    with pytest.raises(ConfigError, match="reader_id"):
        parse_toml(b'reader_id = "north\\ndoor"')


def test_byte_order_mark_and_crlf_are_accepted(parse_toml):
    content = b'\xef\xbb\xbfreader = "simulated"\r\nhealth_interval_s = 2\r\n'
    assert parse_toml(content) == Config(reader="simulated", health_interval_s=2)


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (b"allow-simulated = true", "unknown key 'allow-simulated'; did you mean 'allow_simulated'"),
        (b"zzz = 1", "choose from reader, model"),
        (b'mode = "Continous"', "did you mean 'continuous'"),
        (b'threads = "two"', "Expected `int`.*`threads`"),
        (b"health_interval_s = nan", "health_interval_s"),
        (b"publish_images = true", "needs mode"),
        (b"threads = 1\nreader = simulated\n", "line 2.*'reader = simulated'; text needs straight"),
        (b'reader = "simulated', "end of document.*reader = "),
        (b'[audit]\npress = "always"', "'press' does not belong under .audit.; move it above"),
        (b"\xff\xfe", "not UTF-8"),
        (b"a = " + b"[" * 5000, "nested"),
        (b"#" * 2_000_000, "larger than"),
    ],
    ids=range(12),
)
def test_error_message_names_file_and_cause(parse_toml, content, expected_error):
    with pytest.raises(ConfigError, match=rf"pad\.toml: .*{expected_error}"):
        parse_toml(content)


@pytest.mark.parametrize("table_header", [b"[[steps]]", b"[named.first]", b"[last]"])
def test_unknown_keys_are_rejected_in_nested_tables(parse_toml, table_header):
    with pytest.raises(ConfigError, match=r"\.epoch'; did you mean 'epochs'"):
        parse_toml(table_header + b"\nepoch = 3", NestedSchema)

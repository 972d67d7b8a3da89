"""Today's messages satisfy the schema of commit 076d0f9, which was generated from its `Client`'s types."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import get_args

import zmq
from jsonschema import Draft202012Validator
from scripted_daemon import CAMERA_FAULT
from tiny_model import LIVE_FINGERS, SPOOF_FINGERS

from raspireader_pad.service.audit import read_audit_records
from raspireader_pad.service.messages import Blocker, build_message_schema
from raspireader_pad.service.readiness import ReadinessMonitor

RELEASED_SCHEMA = json.loads((Path(__file__).parents[1] / "compatibility/version_1_schema.json").read_text())


def validate_message(message, category):
    for schema in RELEASED_SCHEMA, build_message_schema():
        Draft202012Validator({"$ref": f"#/$defs/{category}", "$defs": schema["$defs"]}).validate(message)


def test_replies_and_events_are_compatible_and_name_the_reader(
    start_tiny_daemon, connect_socket, connect_subscriber, state_dir
):
    start_tiny_daemon(reader_id="door-3")
    subscriber, client = connect_subscriber(), connect_socket(zmq.REQ)
    replies = [client.run_scenario(LIVE_FINGERS[0])]
    assert client.attachments[0].startswith(b"\x89PNG")
    replies += [client.run_scenario(scenario) for scenario in (SPOOF_FINGERS[0], CAMERA_FAULT)]
    replies += [client.fetch_reply(op) for op in ("cancel", "status")] + [client.fetch_reply("open", "last")]
    events = [subscriber.receive_event()]
    while events[-1]["id"] != "last":
        events.append(subscriber.receive_event())
    events.append(subscriber.receive_event("health"))
    assert {event["hint"] for event in events if "hint" in event} == {"lift"}
    for category, messages in ("reply", replies), ("event", events):
        for message in messages:
            validate_message(message, category)
            assert message["reader_id"] == "door-3"
    assert [record.reader_id for record in read_audit_records(state_dir)] == ["door-3"] * 4
    assert replies[4]["version"] == version("raspireader-pad")


def test_status_is_compatible_for_every_cause(start_tiny_daemon, connect_socket, monkeypatch):
    start_tiny_daemon()
    client = connect_socket()
    for cause in get_args(Blocker):
        monkeypatch.setattr(ReadinessMonitor, "find_blocker", lambda *_, cause=cause: (cause, "detail"))
        status = client.fetch_reply("status")
        validate_message(status, "reply")
        is_new_cause = cause in ("lights", "ambient_light", "lockout")
        assert (status["cause"], status["blocked_by"]) == (cause, "reader" if is_new_cause else cause)

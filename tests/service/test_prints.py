"""The print that accompanies `live`: its formats, its quality, and `min_quality`."""

import hashlib
import io
import json
from datetime import datetime, timedelta

import numpy as np
import pytest
from PIL import Image
from scripted_daemon import FINGERS, ScriptedReader
from tiny_model import LIVE_FINGERS, SPOOF_FINGERS

from raspireader_pad import Client
from raspireader_pad.iso19794 import Compression, parse_record
from raspireader_pad.service.audit import read_audit_records

EXPECTED_PIXELS = FINGERS[LIVE_FINGERS[0]].views["processed"]


@pytest.mark.parametrize("image_format", [None, "png", "jpeg2000", "iso19794-4"])
def test_each_format_has_judged_pixels_and_its_own_digest(
    start_tiny_daemon, connect_socket, state_dir, image_format
):
    start_tiny_daemon()
    client = connect_socket()
    reply = client.fetch_reply(**{"image_format": image_format} if image_format else {})
    [data], info = client.attachments, reply["image"]
    [audit_record] = read_audit_records(state_dir)
    assert info["sha256"] == audit_record.image_sha256 == hashlib.sha256(data).hexdigest()
    assert (info["format"], info["ppi"], info["height"], info["width"]) == (
        image_format or "png",
        500,
        *EXPECTED_PIXELS.shape,
    )
    if image_format == "iso19794-4":
        record = parse_record(data)
        assert (record.width, record.ppi, record.quality) == (info["width"], 500, info["quality"])
        assert record.compression is Compression.JPEG2000_LOSSLESS
        assert abs(datetime.fromisoformat(reply["captured_at"]) - record.captured_at) < timedelta(
            milliseconds=1
        )
        data = record.image
    image = Image.open(io.BytesIO(data))
    assert (image.format, image.mode) == ("PNG" if info["format"] == "png" else "JPEG2000", "L")
    assert np.array_equal(image, EXPECTED_PIXELS)
    if image.format == "PNG":
        assert image.info["dpi"] == pytest.approx((500, 500), abs=0.01)


@pytest.mark.parametrize(
    "fields", [{"image_format": "wsq"}, {"min_quality": 101}, {"min_quality": -1}, {"min_quality": "high"}]
)
def test_invalid_option_is_refused(start_tiny_daemon, connect_socket, fields):
    start_tiny_daemon()
    reply = connect_socket().fetch_reply(**fields)
    assert (reply["reason"], next(iter(fields)) in reply["detail"]) == ("bad_request", True)


def test_min_quality_is_inclusive_and_withholds_the_image(start_tiny_daemon, endpoint, connect_socket):
    start_tiny_daemon()
    with Client(endpoint, allow_simulated=True, connect_timeout=60) as client:
        quality = client.verify(60).quality
        assert 0 < quality < 100
        assert client.verify(60, min_quality=quality).verdict == "live"
    socket = connect_socket()
    reply = socket.fetch_reply(min_quality=quality + 1)
    assert (reply["verdict"], reply["reason"]) == ("retry", "low_quality")
    assert "image" not in reply and not socket.attachments


def test_min_quality_does_not_hide_a_spoof(start_tiny_daemon, connect_socket):
    start_tiny_daemon(ScriptedReader(SPOOF_FINGERS[0]))
    assert connect_socket().fetch_reply(min_quality=100)["verdict"] == "spoof"


def test_ask_saves_the_requested_format(start_tiny_daemon, endpoint, cli, tmp_path):
    start_tiny_daemon()
    path = tmp_path / "print.iso"
    command = ["ask", "--endpoint", endpoint, "--allow-simulated", "--json", "--save-image", path]
    reply = json.loads(cli(*command, "--image-format=iso19794-4").stdout)
    assert parse_record(path.read_bytes()).quality == reply["quality"]
    assert "low_quality" in cli(*command, "--min-quality", 100, status=3).stdout
    assert not path.exists()

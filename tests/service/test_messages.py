import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raspireader_pad.service.messages import (
    BadRequest,
    CancelRequest,
    StatusRequest,
    VerifyRequest,
    parse_request,
)

VERIFY_FIELDS = {"v": 1, "op": "verify", "id": "a"}


def parse_fields(fields):
    return parse_request([json.dumps(fields).encode()])


def build_nested_list(depth):
    return json.loads("[" * depth + "]" * depth)


def test_unknown_fields_are_ignored():
    request = parse_fields({**VERIFY_FIELDS, "lane": build_nested_list(15)})
    assert request == VerifyRequest(v=1, id="a", timeout_ms=10_000, mode="touch")


@pytest.mark.parametrize(
    "overrides",
    [
        {"v": 2},
        {"v": True},
        {"op": "open"},
        {"op": ["verify"]},
        {"mode": "swipe"},
        {"level": "lenient"},
        {"press": "yes"},
        {"timeout_ms": -1},
        {"timeout_ms": 600_001},
        {"timeout_ms": "5"},
        {"lane": build_nested_list(16)},
        {"id": 17},
        {"id": ""},
    ],
    ids=str,
)
def test_bad_request_retains_its_id(overrides):
    request = parse_fields(VERIFY_FIELDS | overrides)
    assert isinstance(request, BadRequest)
    assert request.id == (VERIFY_FIELDS | overrides)["id"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"null",
        b"[]",
        b'{"v":1,"op":"verify"}',
        b'{"v":1,"op":"verify","id":"\xff"}',
        b'{"v":1,"op":"verify","id":"\\ud800"}',
        b'{"v":1,"op":"verify","id":"a","timeout_ms":NaN}',
        b'{"v":1,"op":"verify","id":"' + b"a" * 257 + b'"}',
        b'{"v":1,"op":"verify","id":' + b"9" * 9000 + b"}",
        b'{"v":1,"op":"verify","id":"a"}' + b" " * 65536,
        b"[" * 60_000,
    ],
    ids=range(11),
)
def test_bad_request_has_no_id_when_id_is_unreadable(body):
    request = parse_request([body])
    assert isinstance(request, BadRequest)
    assert request.id is None


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


@given(st.dictionaries(st.sampled_from(["v", "op", "id", "mode", "timeout_ms"]), JSON_VALUES), st.binary())
def test_parse_request_never_raises(overrides, random_bytes):
    for request in parse_fields(VERIFY_FIELDS | overrides), parse_request([random_bytes]):
        assert isinstance(request, VerifyRequest | CancelRequest | StatusRequest | BadRequest)

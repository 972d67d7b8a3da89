import errno
import sys

import cv2
import numpy as np
import pytest

from raspireader_pad import cli
from raspireader_pad.config import load_config
from raspireader_pad.errors import ConfigError, DataError, is_out_of_memory


def allocate_with_numpy():
    np.empty(2**60, np.uint8)


def allocate_with_opencv():
    cv2.resize(np.zeros((1, 1, 4)), (2**26, 2**26))


@pytest.mark.parametrize("allocate", [allocate_with_numpy, allocate_with_opencv])
def test_program_reports_a_failed_allocation_in_one_line(monkeypatch, capsys, allocate):
    monkeypatch.setattr(cli, "build_app", lambda _: allocate())
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["raspireader-pad"])
    with pytest.raises(SystemExit, match="1"):
        cli.main()
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: out of memory")


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OSError(errno.ENOMEM, "Cannot allocate memory", "a.png"), True),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), True),
        (RuntimeError("Status Message: std::bad_alloc"), True),
        (RuntimeError("shape mismatch"), False),
        (DataError("'out of memory.png' has no label"), False),
        (OSError(errno.ENOENT, "No such file or directory", "out of memory.png"), False),
    ],
)
def test_only_failed_allocations_are_out_of_memory(error, expected):
    wrapper = DataError("cannot load")
    wrapper.__cause__ = error
    assert is_out_of_memory(error) is is_out_of_memory(wrapper) is expected


@pytest.mark.parametrize(
    ("line", "name"),
    [("a\xa0= 1", "no-break space"), ("a =\xa01", "no-break space"), ("a = 1\u200b", "zero width space")],
)
def test_invisible_character_in_toml_is_named(tmp_path, line, name):
    (tmp_path / "config.toml").write_text(f"{line}\n")
    with pytest.raises(ConfigError, match=rf"line 1.* is a {name} \(U\+"):
        load_config(tmp_path / "config.toml")

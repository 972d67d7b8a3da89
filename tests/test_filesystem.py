import math
import os
import threading
from pathlib import Path

import pytest

from raspireader_pad.filesystem import (
    FileLock,
    FileTooLargeError,
    NotRegularFileError,
    read_bounded,
    stage_directory,
    write_atomically,
)


@pytest.mark.parametrize("is_directory", [False, True])
def test_lock_is_exclusive_until_released_or_closed(tmp_path, is_directory):
    path = tmp_path if is_directory else tmp_path / "lock"
    with FileLock(path, is_directory=is_directory) as first:
        with FileLock(path, is_directory=is_directory) as second:
            assert first.acquire()
            assert not second.acquire(0.1)
            timer = threading.Timer(0.1, first.release)
            timer.start()
            assert second.acquire(math.inf)
            timer.join()
            assert not first.acquire()
        assert first.acquire()


@pytest.mark.parametrize("is_directory", [False, True])
def test_lock_does_not_follow_symbolic_link(tmp_path, is_directory):
    (tmp_path / "link").symlink_to(tmp_path if is_directory else tmp_path / "target")
    with pytest.raises(OSError):
        FileLock(tmp_path / "link", is_directory=is_directory)
    assert not (tmp_path / "target").exists()


@pytest.mark.parametrize("content", [b"", b"1234"])
def test_file_within_limit_is_read(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    assert read_bounded(tmp_path / "file", 4) == content


def test_file_over_limit_is_rejected(tmp_path):
    (tmp_path / "file").write_bytes(b"12345")
    with pytest.raises(FileTooLargeError, match=r"limit of 4 bytes \(size 5\)"):
        read_bounded(tmp_path / "file", 4)


def read_through_pipe(content, max_bytes):
    read_fd, write_fd = os.pipe()
    os.write(write_fd, content)
    os.close(write_fd)
    try:
        return read_bounded(Path(f"/dev/fd/{read_fd}"), max_bytes)
    finally:
        os.close(read_fd)


def test_limit_applies_to_pipe():
    assert read_through_pipe(b"1234", 4) == b"1234"
    with pytest.raises(FileTooLargeError):
        read_through_pipe(b"12345", 4)


def test_regular_only_rejects_fifo_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(NotRegularFileError):
        read_bounded(tmp_path / "fifo", 4, regular_only=True)


def test_atomic_writes_sync_content_before_rename_and_directory_after(tmp_path, monkeypatch):
    target, syncs = tmp_path / "target", []
    monkeypatch.setattr(os, "fsync", lambda fd: syncs.append((os.fstat(fd).st_ino, target.exists())))
    write_atomically(target, b"content")
    assert syncs == [(target.stat().st_ino, False), (tmp_path.stat().st_ino, True)]
    target.unlink()
    syncs.clear()
    with stage_directory(target) as staging_directory:
        (staging_directory / "file").write_bytes(b"content")
    expected = [(target / "file", False), (target, False), (tmp_path, True)]
    assert syncs == [(path.stat().st_ino, is_renamed) for path, is_renamed in expected]

import cv2
import numpy as np
import pytest


class FileTreeBuilder:
    """Writes test files under `root`."""

    def __init__(self, root):
        self._root = root
        self._rng = np.random.default_rng(0)

    def write_files(self, *image_names, text_files=None):
        """Write a distinct small image for each name, and `text_files` (name to content). Return the root."""
        contents = {name: text.encode() for name, text in (text_files or {}).items()}
        for name in image_names:
            contents[name] = cv2.imencode(".png", self._rng.integers(0, 256, (8, 8), np.uint8))[1].tobytes()
        for name, content in contents.items():
            (self._root / name).parent.mkdir(parents=True, exist_ok=True)
            (self._root / name).write_bytes(content)
        return self._root


@pytest.fixture
def file_tree(tmp_path):
    return FileTreeBuilder(tmp_path)

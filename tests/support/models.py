"""Edit a model directory without the product's writer."""

import hashlib
import json


def write_manifest_and_checksums(directory, manifest):
    """Write the dictionary `manifest` to `directory`, and recompute the checksums."""
    (directory / "manifest.json").write_text(json.dumps(manifest))
    paths = sorted(path for path in directory.iterdir() if path.name != "SHA256SUMS")
    checksums = (f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in paths)
    (directory / "SHA256SUMS").write_text("".join(checksums))

"""A gallery of enrolled fingers, matched with NIST's MINDTCT and BOZORTH3. Both example kiosks use it.

It stores minutiae, never images, in one file per person: delete the file to revoke access.
As a program, it reads a JSON list of base64 PNG files from standard input, and prints a JSON object.
"""

import argparse
import base64
import json
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import nbis

MATCH_THRESHOLD = 40  # BOZORTH3's conventional threshold; calibrate it on your own data
# nbis-python writes the 2011 edition of ISO/IEC 19794-2. nbis-py, for older systems, writes that of 2005.
_TEMPLATE_FORMAT = "iso_19794_2_2011" if hasattr(nbis.Minutiae, "to_iso_19794_2_2011") else "iso_19794_2_2005"


class GalleryError(Exception):
    pass


class Gallery:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._extractor = nbis.new_nbis_extractor(
            nbis.NbisExtractorSettings(
                min_quality=0, get_center=False, check_fingerprint=False, compute_nfiq2=False, ppi=500
            )
        )

    def validate_new_name(self, name: str) -> None:
        if not re.fullmatch(r"\w[\w .-]{0,49}", name):
            raise GalleryError(f"name must be 1 to 50 letters, digits, spaces, dots or hyphens, got {name!r}")
        if (self._directory / f"{name}.json").exists():
            raise GalleryError(f"{name} is already enrolled")

    def enrol_finger(self, name: str, images: Sequence[bytes]) -> None:
        self.validate_new_name(name)
        touches = [self._extractor.extract_minutiae(image) for image in images]
        for touch in touches:
            if max(touch.compare(other) for other in touches if other is not touch) < MATCH_THRESHOLD:
                raise GalleryError("the touches do not match each other; use one finger for all of them")
            if enrolled_name := self._find_match(touch):
                raise GalleryError(f"this finger is already enrolled as {enrolled_name}")
        templates = [getattr(touch, f"to_{_TEMPLATE_FORMAT}")().hex() for touch in touches]
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        # The file has mode 0600, and a running door never sees it incomplete.
        with tempfile.NamedTemporaryFile("w", dir=self._directory) as file:
            json.dump({"format": _TEMPLATE_FORMAT, "templates": templates}, file)
            file.flush()
            (self._directory / f"{name}.json").hardlink_to(file.name)

    def identify_finger(self, image: bytes) -> str | None:
        """Return the name of the best match, or None if nobody reaches `MATCH_THRESHOLD`."""
        return self._find_match(self._extractor.extract_minutiae(image))

    def _find_match(self, probe: nbis.Minutiae) -> str | None:
        matches = [
            (probe.compare(template), path.stem)
            for path in self._directory.glob("*.json")
            for template in self._load_templates(path)
        ]
        similarity, name = max(matches, default=(0, None))
        return name if similarity >= MATCH_THRESHOLD else None

    def _load_templates(self, path: Path) -> list[nbis.Minutiae]:
        """A corrupt file denies access to its own person only."""
        try:
            entry = json.loads(path.read_text())
            load_template = getattr(self._extractor, f"load_{entry['format']}")
            return [load_template(bytes.fromhex(template)) for template in entry["templates"]]
        except (OSError, ValueError, LookupError, TypeError, AttributeError, nbis.NbisError) as error:
            print(f"skipped {path}: {error!r}", file=sys.stderr)
            return []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gallery", type=Path)
    parser.add_argument("operation", choices=["validate", "enrol", "identify"])
    parser.add_argument("name", nargs="?", default="")
    options = parser.parse_args()
    gallery, name = Gallery(options.gallery), options.name
    images = [base64.b64decode(text) for text in json.load(sys.stdin)]
    try:
        match options.operation:
            case "validate":
                gallery.validate_new_name(name)
            case "enrol":
                gallery.enrol_finger(name, images)
            case "identify":
                name = gallery.identify_finger(images[0])
        print(json.dumps({"name": name}))
    except (GalleryError, OSError, nbis.NbisError) as error:
        print(json.dumps({"error": str(error)}))


if __name__ == "__main__":
    main()

"""The names that other programs give to the columns of manifests and score files."""

import re
from collections.abc import Sequence

from raspireader_pad.datasets.metadata import normalize_name
from raspireader_pad.presentation import Label

# Boolean label columns, and the label that true means in each.
LABEL_BY_BOOLEAN_COLUMN: dict[str, Label] = {
    **dict.fromkeys(("isbonafide", "islive", "isalive", "isreal", "isgenuine"), "live"),
    **dict.fromkeys(("isattack", "isspoof", "isfake"), "spoof"),
}
LIVENESS_SCORE_COLUMNS = ("livenessscore", "livescore", "bonafidescore", "liveness")
# In order of precedence, after the column's own name.
_SYNONYMS = {
    "path": ("filepath", "imagepath", "filename", "file", "imagename", "image"),
    "label": ("groundtruth", "truelabel", "truth", *LABEL_BY_BOOLEAN_COLUMN, "class", "labels"),
    "score": ("scores", "padscore", "spoofscore", "attackscore", *LIVENESS_SCORE_COLUMNS),
    "subject": (
        "subjectid", "person", "personid", "participant", "participantid", "user", "userid", "client",
        "clientid", "identity", "realid", "claimedid",
    ),
    "material": (
        "spoofmaterial", "attackmaterial", "attacktype", "spooftype", "paispecies", "paitype",
        "pai", "species",
    ),
    "finger": ("fingerid", "fingername", "fingerposition"),
    "ppi": ("dpi", "resolutionppi", "resolutiondpi"),
    "sensor": ("sensorid", "scanner", "device"),
    "site": ("siteid", "location"),
}  # fmt: skip


def normalize_column_name(cell: str) -> str:
    """Return a key that is the same for subject_id, Subject ID and subjectId."""
    return re.sub(r"[\W_]", "", normalize_name(cell))


def find_column_key(column: str, header_keys: Sequence[str]) -> str | None:
    """Return the key in `header_keys` that supplies `column`."""
    return next((key for key in (column, *_SYNONYMS.get(column, ())) if key in header_keys), None)

import shutil

import pytest

from raspireader_pad.datasets.deduplication import compute_content_digest, process_samples
from raspireader_pad.datasets.finding import find_labelled_samples
from raspireader_pad.errors import DataError


def load_name(sample):
    return compute_content_digest(sample.load()), sample.path.name


def process_dataset(root, **options):
    """Return the index and name of each result, and the error of each sample that failed."""
    errors = {}
    results = process_samples(
        find_labelled_samples(root),
        load_name,
        description="Loading",
        on_error=lambda sample, error: errors.update({sample.path.name: error}),
        **options,
    )
    return [(result.index, result.value) for result in results], errors


@pytest.mark.parametrize(
    ("keep_duplicates", "expected"),
    [(False, [(0, "a.png"), (3, "d.png")]), (True, [(0, "a.png"), (2, "c.png"), (3, "d.png")])],
)
def test_failures_are_reported_and_duplicates_are_optionally_dropped(file_tree, keep_duplicates, expected):
    root = file_tree.write_files("live/a.png", "spoof/d.png", text_files={"live/b.png": "text"})
    shutil.copy(root / "live/a.png", root / "live/c.png")
    results, errors = process_dataset(root, keep_duplicates=keep_duplicates)
    assert results == expected
    assert list(errors) == ["b.png"]
    assert (errors["b.png"].__traceback__, errors["b.png"].__context__) == (None, None)


def test_duplicates_with_conflicting_labels_are_rejected(file_tree):
    root = file_tree.write_files("live/a.png", "spoof/b.png")
    shutil.copy(root / "live/a.png", root / "spoof/b.png")
    with pytest.raises(DataError, match=r"a\.png and .*b\.png .* conflicting labels: live and spoof"):
        process_dataset(root)

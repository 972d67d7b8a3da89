"""`review` with several capture names."""

from unittest.mock import Mock

from raspireader_pad.datasets.storage import save_presentation
from raspireader_pad.profile import reference_profile
from raspireader_pad.setup import review
from raspireader_pad.setup.collection import Collection
from raspireader_pad.simulation import simulate


def test_review_scans_the_directory_once_and_ignores_repeated_names(in_process_cli, tmp_path, monkeypatch):
    names = [f"20270107T00314{index}Z-00000000{index}-spoof" for index in range(3)]
    paths = [tmp_path / "state/captures" / name for name in names]
    for subject, path in enumerate(paths):
        save_presentation(simulate(5, subject=subject, profile=reference_profile(500)), path)
    find_kept_captures = Mock(wraps=review.find_kept_captures)
    monkeypatch.setattr(review, "find_kept_captures", find_kept_captures)

    options = "--label", "live", "--person", "new", "--state-dir", tmp_path / "state"
    in_process_cli("review", tmp_path / "collection", *names, paths[0], *options)

    collection = Collection(tmp_path / "collection")
    assert collection.list_reviewed_names(collection.people) == set(names)
    assert find_kept_captures.call_count == 1

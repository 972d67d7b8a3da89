"""A reader that replays stored presentations."""

from dataclasses import replace
from pathlib import Path

from raspireader_pad.datasets.finding import Sample, find_samples
from raspireader_pad.errors import UnscorableError
from raspireader_pad.presentation import Presentation
from raspireader_pad.readers.base import CaptureRequest, VirtualReader
from raspireader_pad.verdict import Reason


class ReplayReader(VirtualReader):
    """Returns each presentation under `path` once, in sorted order.

    A press request receives the clip too, as the `replay` command does. A touch request receives only the
    views, as it would from the cameras.
    """

    name = "replay"

    def __init__(self, path: Path, delay_s: float = 0.0) -> None:
        super().__init__(delay_s)
        self._samples = iter(find_samples(path))
        self._current_sample: Sample | None = None

    def _produce_presentation(self, request: CaptureRequest) -> Presentation:
        if not (request.same_finger and self._current_sample):
            self._current_sample = next(self._samples, None)
        if self._current_sample is None:
            self.last_error = "every stored presentation has been replayed"
            raise UnscorableError(Reason.REPLAY_FINISHED, self.last_error)
        presentation = self._current_sample.load()
        if not request.press:
            return replace(presentation, press=None)
        if presentation.press is None:
            raise UnscorableError(Reason.WRONG_INPUT, "the stored presentation has no press clip")
        return presentation

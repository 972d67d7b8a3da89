"""Identify presentations by a digest of their pixels, and process a dataset without its duplicates.

File names cannot identify a presentation: they repeat between datasets and change within one.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from raspireader_pad.datasets.finding import Sample
from raspireader_pad.errors import DataError, UnscorableError
from raspireader_pad.parallel import map_ordered
from raspireader_pad.presentation import Clip, Image, Presentation
from raspireader_pad.progress import track_progress


@dataclass(frozen=True)
class ProcessedSample[T]:
    index: int  # in the sequence given to process_samples
    sample: Sample
    digest: str
    value: T


def compute_content_digest(presentation: Presentation) -> str:
    """Return 16 hex digits that are invariant to renaming, relabelling and lossless format conversion.

    The clip counts only if there are no views, so a presentation has the same digest with or without it.
    """
    if presentation.press and not presentation.views:
        return compute_clip_digest(presentation.press)
    # View names set the order but are not hashed, so a single image has the same digest in any role.
    return _hash_images(image for _, image in sorted(presentation.views.items()))


def compute_clip_digest(clip: Clip) -> str:
    return _hash_images([clip.frames])


def process_samples[T](
    samples: Sequence[Sample],
    process: Callable[[Sample], tuple[str, T]],
    *,
    description: str,
    on_error: Callable[[Sample, UnscorableError], None],
    keep_duplicates: bool = False,
) -> Iterator[ProcessedSample[T]]:
    """Apply `process` to `samples` on a thread pool, and yield the results lazily and in order.

    `process` loads a sample and returns its digest and a value. If it raises UnscorableError, the sample is
    skipped and `on_error` is called on the consumer's thread. `description` labels the progress bar.
    """

    def try_process(sample: Sample) -> tuple[str, T] | UnscorableError:
        try:
            return process(sample)
        except UnscorableError as error:
            # A copy, because the traceback and chained exceptions keep the decoded images in memory.
            return UnscorableError(error.reason, error.detail)

    def generate_results() -> Iterator[ProcessedSample[T]]:
        results = track_progress(map_ordered(try_process, samples), description, len(samples))
        for index, (sample, result) in enumerate(zip(samples, results, strict=True)):
            if isinstance(result, UnscorableError):
                on_error(sample, result)
            else:
                yield ProcessedSample(index, sample, *result)

    return generate_results() if keep_duplicates else drop_duplicates(generate_results())


def drop_duplicates[T](items: Iterable[ProcessedSample[T]]) -> Iterator[ProcessedSample[T]]:
    """Yield the first item with each digest. Raise DataError if a duplicate has a different label."""
    first_by_digest: dict[str, Sample] = {}
    for item in items:
        first = first_by_digest.get(item.digest)
        if first is None:
            first_by_digest[item.digest] = item.sample
            yield item
        elif first.meta.label != item.sample.meta.label:
            raise DataError(
                f"{first.path} and {item.sample.path} have identical pixels but conflicting labels: "
                f"{first.meta.label} and {item.sample.meta.label}"
            )


def _hash_images(images: Iterable[Image]) -> str:
    digest = hashlib.sha256()
    for image in images:
        digest.update(repr(image.shape).encode())
        digest.update(np.ascontiguousarray(image).data)
    return digest.hexdigest()[:16]

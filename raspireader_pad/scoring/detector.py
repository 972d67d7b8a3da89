"""Score presentations with a model and decide their verdicts."""

import hashlib
import math
import os
import time
from dataclasses import dataclass, field

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from raspireader_pad.errors import ConfigError, ModelError, UnscorableError
from raspireader_pad.imaging.preprocessing import (
    PreprocessedPresentation,
    preprocess_presentation,
    preprocess_valid_presentation,
    select_profile,
)
from raspireader_pad.imaging.print_formats import encode_tagged_png
from raspireader_pad.imaging.specs import get_channel_count
from raspireader_pad.imaging.validation import validate_input
from raspireader_pad.parallel import parallel_map
from raspireader_pad.presentation import Image, Presentation
from raspireader_pad.scoring.fusion import (
    DOUBT_MARGIN,
    combine_press_evidence,
    evidence_to_score,
    find_vetoes,
    fuse_press,
    fuse_scores,
    scores_to_evidence,
)
from raspireader_pad.scoring.manifest import PRESS_MEMBER_NAME, Member
from raspireader_pad.scoring.model import Model, locate_model
from raspireader_pad.scoring.press import compute_press_raw_score, compute_press_test_score, preprocess_clip
from raspireader_pad.verdict import DEFAULT_LEVEL, LEVELS, Level, Reason, Result

_TEST_VECTOR_TOLERANCE = 2e-3


class MemberNetwork:
    """One member's ONNX network. Its input is uint8 crops of shape (count, side, side, channels)."""

    def __init__(self, graph: bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # the layers are too small to parallelize, so members are instead
        options.log_severity_level = 4  # failures are raised as exceptions
        options.enable_cpu_mem_arena = False  # members then reuse each other's memory, which is in cache
        self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self.input_shape: tuple[int, ...] = tuple(self._session.get_inputs()[0].shape)

    def compute_logits(self, crops: Image) -> NDArray[np.float32]:
        return self._session.run(["logits"], {"crops": crops})[0]

    def compute_features(self, crops: Image) -> NDArray[np.float32]:
        return self._session.run(["features"], {"crops": crops})[0]

    def compute_raw_score(self, crops: Image) -> float:
        return float(self.compute_logits(crops).mean())

    def compute_test_logit(self) -> float:
        """Return the raw score of the test vector: deterministic noise, identical on every machine."""
        noise = hashlib.shake_128(b"raspireader-pad").digest(math.prod(self.input_shape))
        return self.compute_raw_score(np.frombuffer(noise, np.uint8).reshape(self.input_shape))


@dataclass(frozen=True)
class _FusedScore:
    score: float
    member_scores: dict[str, float]
    vetoes: list[str] = field(default_factory=list)


class _StageTimer:
    """Measures consecutive stages: each starts when the previous one ends."""

    def __init__(self) -> None:
        self.timings_ms: dict[str, float] = {}
        self._start_time = time.perf_counter()

    def end_stage(self, name: str) -> None:
        end_time = time.perf_counter()
        self.timings_ms[name] = round(1000 * (end_time - self._start_time), 2)
        self._start_time = end_time


class Detector:
    """Scores presentations with `model`: a model directory, "demo", or None for the installed model.

    `threads` is the maximum number of threads that score one presentation. A Detector is thread-safe.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, threads: int = 1) -> None:
        if threads < 1:
            raise ConfigError(f"threads must be 1 or more, not {threads}")
        self._max_threads = threads
        self.model = Model.read(locate_model(model))
        self.networks = {member.name: self._load_network(member) for member in self.model.manifest.members}
        self._verify_press_member()

    def judge(self, presentation: Presentation, level: Level = DEFAULT_LEVEL) -> Result:
        """Return the verdict at `level`. Unscorable input gives `retry` or `fault`, not an exception."""
        if level not in LEVELS:
            raise ConfigError(f"level is {level!r}, expected one of {', '.join(LEVELS)}")
        manifest = self.model.manifest
        simulated = presentation.meta.simulated or manifest.simulated
        timer = _StageTimer()
        preprocessed, fused = None, None
        try:
            if manifest.members:  # a press-only model has no still members
                profile = select_profile(presentation, manifest.profile)
                validate_input(presentation, manifest.inputs, profile)
                preprocessed = preprocess_valid_presentation(presentation, manifest.inputs, profile)
                timer.end_stage("imaging")
                raw_scores = self.compute_raw_scores(preprocessed)
                fused = self._fuse_stills(raw_scores)
                timer.end_stage("members")
            if presentation.press or fused is None:
                fused = self._score_and_fuse_press(presentation, preprocessed, fused)
                timer.end_stage("press")
        except UnscorableError as error:
            return self.build_error_result(error, simulated=simulated, level=level)
        return self._decide_verdict(fused, preprocessed, timer.timings_ms, level, simulated=simulated)

    def doubtful(self, result: Result) -> bool:
        """Return whether `result` has no press and is within `DOUBT_MARGIN` of the threshold."""
        if result.score is None or PRESS_MEMBER_NAME in result.scores:
            return False
        evidence, threshold_evidence = scores_to_evidence(
            [result.score, self.model.manifest.get_threshold(result.level or DEFAULT_LEVEL)]
        )
        return bool(abs(evidence - threshold_evidence) < DOUBT_MARGIN)

    def preprocess(self, presentation: Presentation) -> PreprocessedPresentation:
        """Rectify and segment the still views, and check their quality. Raises `UnscorableError`."""
        manifest = self.model.manifest
        if not manifest.members:
            raise UnscorableError(Reason.WRONG_INPUT, "the model scores press clips only, not still views")
        return preprocess_presentation(presentation, manifest.inputs, manifest.profile)

    def compute_raw_scores(self, preprocessed: PreprocessedPresentation) -> dict[str, float]:
        """Return the still members' raw scores in manifest order. Raises `UnscorableError`."""

        def score_member(member: Member) -> tuple[str, float]:
            crops = preprocessed.get_crops(member.crop)
            return member.name, self.networks[member.name].compute_raw_score(crops)

        raw_scores = dict(parallel_map(score_member, self.model.manifest.members, self._max_threads))
        require_finite_scores(raw_scores)
        return raw_scores

    def score_press(
        self, presentation: Presentation, preprocessed: PreprocessedPresentation | None
    ) -> tuple[float, list[UnscorableError]]:
        """Return the press member's raw score, and an error for each press check that failed."""
        member, svm = self.model.manifest.press, self.model.press_svm
        if member is None or svm is None:
            raise UnscorableError(
                Reason.WRONG_INPUT, "the model has no press member, so it cannot score a press clip"
            )
        press = preprocess_clip(presentation, member, preprocessed.processed_image if preprocessed else None)
        return compute_press_raw_score(svm, member.descriptor, press.runs), list(press.failures.values())

    def build_error_result(
        self, error: UnscorableError, *, simulated: bool = False, level: Level = DEFAULT_LEVEL
    ) -> Result:
        """Return the `retry` or `fault` result for a presentation that could not be scored."""
        return Result(
            reason=error.reason,
            detail=error.detail,
            threshold=self.model.manifest.get_threshold(level),
            level=level,
            model=self.model.digest,
            simulated=simulated or self.model.manifest.simulated,
        )

    def _fuse_stills(self, raw_scores: dict[str, float]) -> _FusedScore:
        score_vector = np.array(list(raw_scores.values()))
        score, member_scores = fuse_scores(self.model.manifest, score_vector)
        return _FusedScore(
            float(score),
            dict(zip(raw_scores, member_scores.tolist(), strict=True)),
            find_vetoes(self.model.manifest, score_vector),
        )

    def _score_and_fuse_press(
        self,
        presentation: Presentation,
        preprocessed: PreprocessedPresentation | None,
        stills: _FusedScore | None,
    ) -> _FusedScore:
        raw_score, failures = self.score_press(presentation, preprocessed)
        require_finite_scores({PRESS_MEMBER_NAME: raw_score})
        if failures:
            raise failures[0]
        member, threshold = self.model.manifest.press, self.model.manifest.threshold
        assert member is not None
        still_evidence = scores_to_evidence(stills.score) if stills else None
        score = float(fuse_press(member, threshold, raw_score, still_evidence))
        press_evidence = combine_press_evidence(member, raw_score, None)
        press_scores = {PRESS_MEMBER_NAME: float(evidence_to_score(press_evidence))}
        if stills is None:
            return _FusedScore(score, press_scores)
        return _FusedScore(score, stills.member_scores | press_scores, stills.vetoes)

    def _decide_verdict(
        self,
        fused: _FusedScore,
        preprocessed: PreprocessedPresentation | None,
        timings_ms: dict[str, float],
        level: Level,
        *,
        simulated: bool,
    ) -> Result:
        threshold = self.model.manifest.get_threshold(level)
        is_live = fused.score < threshold
        image = None
        if is_live and preprocessed and "processed" in preprocessed.rectified_views:
            image = encode_tagged_png(preprocessed.processed_image)
        is_vetoed = not is_live and fused.vetoes
        return Result(
            reason=Reason.OK if is_live else Reason.ATTACK_DETECTED,
            detail=f"vetoed by {', '.join(fused.vetoes)}" if is_vetoed else "",
            score=fused.score,
            threshold=threshold,
            level=level,
            scores=fused.member_scores,
            model=self.model.digest,
            simulated=simulated,
            image=image,
            timings_ms=timings_ms,
        )

    def _load_network(self, member: Member) -> MemberNetwork:
        crop = member.crop
        channel_count = get_channel_count(self.model.manifest.inputs, crop.view)
        expected_shape = (crop.count, crop.side, crop.side, channel_count)
        try:
            network = MemberNetwork(self.model.graphs[member.name])
            test_logit = network.compute_test_logit() if network.input_shape == expected_shape else None
        except Exception as error:  # ONNX Runtime's errors have no narrower base class
            raise ModelError(f"member {member.name} cannot run: {error}") from error
        if test_logit is None:
            raise ModelError(
                f"member {member.name} fails its test vector: "
                f"input shape {network.input_shape}, expected {expected_shape}"
            )
        _verify_test_score(member.name, test_logit, member.test_logit)
        return network

    def _verify_press_member(self) -> None:
        if (member := self.model.manifest.press) and self.model.press_svm:
            try:
                test_score = compute_press_test_score(self.model.press_svm, member.descriptor)
            except (ValueError, TypeError, ConfigError) as error:
                raise ModelError(f"member {PRESS_MEMBER_NAME} cannot run: {error}") from error
            _verify_test_score(PRESS_MEMBER_NAME, test_score, member.test_score)


def require_finite_scores(raw_scores: dict[str, float]) -> None:
    """Raise `UnscorableError` if any member's raw score is NaN or infinite."""
    if invalid := [f"{name} ({score})" for name, score in raw_scores.items() if not math.isfinite(score)]:
        raise UnscorableError(Reason.MODEL_ERROR, f"no finite score from {', '.join(invalid)}")


def _verify_test_score(member_name: str, actual: float, expected: float) -> None:
    if not math.isclose(actual, expected, rel_tol=_TEST_VECTOR_TOLERANCE, abs_tol=_TEST_VECTOR_TOLERANCE):
        raise ModelError(
            f"member {member_name} fails its test vector: raw score {actual:g}, expected {expected:g} "
            f"(tolerance {_TEST_VECTOR_TOLERANCE:g})"
        )

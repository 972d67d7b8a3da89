"""The setup page's Train and Install steps, and the model that explains its verdicts."""

import shlex
import threading
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from raspireader_pad.config import Config, load_config
from raspireader_pad.datasets.finding import find_samples
from raspireader_pad.errors import ConfigError, ModelError, PadError
from raspireader_pad.evaluation.batch import SampleResult, judge_samples
from raspireader_pad.scoring.detector import Detector
from raspireader_pad.scoring.fitness import assess_model_fitness
from raspireader_pad.scoring.manifest import ErrorRate
from raspireader_pad.scoring.model import Model, locate_model, require_signature
from raspireader_pad.scoring.store import ModelStore
from raspireader_pad.service.model_installer import ModelChange, ModelInstaller
from raspireader_pad.setup.collection import INDEX_FILE_NAME, Collection
from raspireader_pad.setup.training_job import TrainingJob, has_training_extra
from raspireader_pad.verdict import Level, Verdict


class ModelController:
    """`recipe` is the value of `--recipe`, and `login` is the reader's `user@host` for SSH."""

    def __init__(
        self,
        config: Config,
        config_path: Path | None,
        collection_directory: Path,
        recipe: str | None,
        login: str,
    ) -> None:
        self.job = TrainingJob(collection_directory)
        self._config, self._config_path = config, config_path
        self._collection_directory, self._recipe, self._login = collection_directory, recipe, login
        self._state_dir = Path(config.state_dir)
        self._model_name = config.model
        self._load_detector = lru_cache(maxsize=1)(Detector)
        self._lock = threading.Lock()

    @property
    def level(self) -> Level:
        return self._config.level

    def get_detector(self) -> Detector:
        """Return the current model, which `model install` may replace at any time. Raises `ModelError`."""
        if self._model_name is None and not (self._state_dir / "model").exists():
            raise ModelError("no model is installed yet")
        return self._load_detector(locate_model(self._model_name, self._state_dir).resolve())

    def find_detector(self) -> Detector | None:
        try:
            return self.get_detector()
        except ModelError:
            return None

    def start_training(self, *, is_pretrained: bool) -> None:
        if not has_training_extra():
            raise ConfigError("training needs the train extra; run deploy/install --train")
        if not self._read_digests():
            raise ConfigError(f"{self._collection_directory} has no captures; collect some first")
        self.job.start_training(self._recipe or ("default" if is_pretrained else None))

    def describe_models(self) -> dict[str, object]:
        detector, candidate = self.find_detector(), self._read_candidate()
        current = detector.model if detector else None
        return {
            "commands": None if has_training_extra() else self._list_workstation_commands(),
            "recipe": self._recipe,
            "current": current and self._describe_model(current),
            "candidate": candidate and self._describe_model(candidate),
            "regressions": self._list_regressions(current, candidate) if current and candidate else [],
            "rollback_digest": self._find_rollback_digest(),
        }

    def compare_on_new_captures(self) -> str | None:
        """Describe the current model's errors on the captures that only the candidate was trained on."""
        detector, candidate = self.find_detector(), self._read_candidate()
        if not (detector and candidate):
            return None
        new_digests = candidate.training_digests - detector.model.training_digests
        names = {name for name, digest in self._read_digests().items() if digest in new_digests}
        if not names:
            return None
        samples = [sample for sample in find_samples(self._collection_directory) if sample.path.name in names]
        results: Iterator[SampleResult[None]] = judge_samples(detector, samples, level=self.level)
        counts = Counter((item.sample.meta.label, item.result.verdict is Verdict.LIVE) for item in results)
        return (
            "On the captures that only the new model has learnt from, the current model rejects "
            f"{counts['live', False]} of {counts['live', False] + counts['live', True]} live fingers "
            f"and accepts {counts['spoof', True]} of {counts['spoof', False] + counts['spoof', True]} spoofs."
        )

    def install_candidate(self, displayed_digest: str) -> ModelChange:
        with self._lock:
            candidate = self._read_candidate()
            _require_displayed_digest(displayed_digest, candidate.digest if candidate else None)
            self._require_candidate_signature()
            change = self._create_installer().install_model(self.job.model_directory)
            self._model_name = None
            return change

    def roll_back_model(self, displayed_digest: str) -> ModelChange:
        with self._lock:
            _require_displayed_digest(displayed_digest, self._find_rollback_digest())
            change = self._create_installer().roll_back_model()
            self._model_name = None
            return change

    def _require_candidate_signature(self) -> None:
        """The page never signs, and does not show the candidate's path, so the error gives the command."""
        try:
            require_signature(self.job.model_directory, load_config(self._config_path).model_keys)
        except ModelError as error:
            command = _format_sign_command(str(self.job.model_directory))
            raise ModelError(f"{error}. Run `sudo {command}`, then install again") from error

    def _create_installer(self) -> ModelInstaller:
        return ModelInstaller(self._config_path, self._config.state_dir)

    def _read_candidate(self) -> Model | None:
        return Model.read(self.job.model_directory) if self.job.model_directory.is_dir() else None

    def _read_digests(self) -> dict[str, str]:
        directory = self._collection_directory
        return Collection(directory).get_digests() if (directory / INDEX_FILE_NAME).is_file() else {}

    def _find_rollback_digest(self) -> str | None:
        models = ModelStore(self._state_dir).list_models()
        return next((model.digest for model in models if model.role == "previous"), None)

    def _describe_model(self, model: Model) -> dict[str, object]:
        manifest = model.manifest
        point, data = manifest.get_operating_point(self.level), manifest.training_data
        return {
            "digest": model.digest,
            "fitness": assess_model_fitness(manifest, self.level)._asdict(),
            "apcer": point.apcer,
            "bpcer": point.bpcer,
            "person_count": data.live_subject_count,
            "live_count": data.live_count,
            "spoof_count": sum(data.spoof_counts.values()),
            "notes": manifest.notes,
        }

    def _list_regressions(self, current: Model, candidate: Model) -> list[str]:
        old, new = (model.manifest.get_operating_point(self.level) for model in (current, candidate))

        def is_worse(old_rate: ErrorRate | None, new_rate: ErrorRate | None) -> bool:
            return bool(old_rate and new_rate and new_rate.value > old_rate.value)

        return [
            description
            for description, old_rate, new_rate in (
                ("accepts more spoofs", old.apcer, new.apcer),
                ("rejects more live fingers", old.bpcer, new.bpcer),
            )
            if is_worse(old_rate, new_rate)
        ]

    def _list_workstation_commands(self) -> list[str]:
        directory, login = self._collection_directory.resolve(), shlex.quote(self._login)
        remote_path = shlex.quote(shlex.quote(str(directory)))  # both shells parse it
        return [
            f"ssh {login} sudo raspireader-pad export {remote_path} - | tar x",
            f"raspireader-pad train {shlex.quote(f'./{directory.name}')} --out site-model",
            *([_format_sign_command("site-model")] if self._config.model_keys else []),
            f"scp -r site-model {login}:",
            f"ssh {login} sudo raspireader-pad model install site-model",
        ]


def _format_sign_command(model_path: str) -> str:
    return f"raspireader-pad model sign {shlex.quote(model_path)} --key KEY.pem"


def _require_displayed_digest(displayed_digest: str, actual_digest: str | None) -> None:
    if displayed_digest != actual_digest:
        raise PadError(
            f"the page shows the model {displayed_digest}, expected {actual_digest or 'none'}; reload it"
        )

"""Run an experiment by name, and write its report, figures and models."""

import json
import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from raspireader_pad.errors import ConfigError
from raspireader_pad.experiments import press, still
from raspireader_pad.experiments.schema import ExperimentConfig, ExperimentReport, serialize_report
from raspireader_pad.filesystem import require_empty_directory, stage_directory
from raspireader_pad.training.workspace import open_workspace

_PRESS_EXPERIMENTS: dict[str, Callable[[ExperimentConfig], ExperimentReport]] = {
    "press": press.run_hold_out,
    "press-subjects": press.run_leave_one_subject_out,
}
_STILL_EXPERIMENTS: dict[str, Callable[[ExperimentConfig], ExperimentReport]] = {
    "paper": still.run_paper_protocol,
    "leave-material-out": still.run_leave_one_material_out,
    "subjects": still.run_subject_hold_out,
}


def run_experiment(name: str, config: ExperimentConfig, output_directory: Path) -> ExperimentReport:
    """Run the experiment `name` in a resumable workspace, which replaces `config.work_directory`."""
    if "WORLD_SIZE" in os.environ:
        raise ConfigError(
            f"WORLD_SIZE is set to {os.environ['WORLD_SIZE']!r}, but experiment runs as one process; "
            "only train runs under torchrun"
        )
    require_empty_directory(output_directory)
    if name in _STILL_EXPERIMENTS:
        config = replace(
            config,
            samples=[sample.drop_press() for sample in config.samples],
            test_samples=config.test_samples and [sample.drop_press() for sample in config.test_samples],
        )
    settings = (name, config.recipe, config.seed, config.site, bool(config.test_samples), config.descriptors)
    with open_workspace(output_directory, config.samples, settings) as work_directory:
        run_protocol = (_STILL_EXPERIMENTS | _PRESS_EXPERIMENTS)[name]
        report = run_protocol(replace(config, work_directory=work_directory))
        with stage_directory(output_directory, mode=0o700) as staging_directory:
            if name in _STILL_EXPERIMENTS:
                shutil.copytree(work_directory, staging_directory / "models")
            report_json = json.dumps(serialize_report(name, config, report), indent=1)
            (staging_directory / "results.json").write_text(report_json)
            for file_name, content in report.figures.items():
                (staging_directory / file_name).write_bytes(content)
    return report

"""Rebuild models/demo on simulated full-size presses."""

import logging
import shutil
import tempfile
from pathlib import Path

from msgspec.structs import replace

from raspireader_pad.cli.model import print_model_summary
from raspireader_pad.datasets.finding import find_labelled_samples
from raspireader_pad.simulation import write_dataset
from raspireader_pad.training.pipeline import train_model
from raspireader_pad.training.recipes import RECIPES

DEMO_MODEL_DIRECTORY = Path(__file__).parents[2] / "models/demo"
# These already separate the simulated fingers from the spoofs, so a network would only add time.
RECIPE = replace(RECIPES["default"], members=("texture", "shapes"))
SUBJECT_COUNT = 60
SEED = 900  # far from commonly used seeds, so that users' simulated fingers are not in the training data


def main() -> None:
    logging.basicConfig(format="%(message)s", level=logging.INFO)
    with tempfile.TemporaryDirectory() as temporary_directory:
        dataset, model_directory = Path(temporary_directory, "data"), Path(temporary_directory, "model")
        write_dataset(dataset, subjects=SUBJECT_COUNT, seed=SEED, press=True)
        train_model(find_labelled_samples(dataset), model_directory, RECIPE, recipe_name="demo", seed=0)
        shutil.rmtree(DEMO_MODEL_DIRECTORY, ignore_errors=True)
        shutil.move(model_directory, DEMO_MODEL_DIRECTORY)
    print_model_summary(DEMO_MODEL_DIRECTORY, as_json=False)


if __name__ == "__main__":
    main()

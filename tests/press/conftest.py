import cv2
import numpy as np
import pytest
from msgspec import structs

from raspireader_pad import Detector
from raspireader_pad.datasets.finding import find_labelled_samples
from raspireader_pad.datasets.storage import save_presentation
from raspireader_pad.presentation import Clip, Presentation
from raspireader_pad.simulation import write_dataset
from raspireader_pad.training.pipeline import train_model
from raspireader_pad.training.recipes import Recipe


@pytest.fixture(scope="session")
def press_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("presses") / "data"
    write_dataset(directory, subjects=5, seed=2, ppi=500, press=True)
    return directory


@pytest.fixture(scope="session")
def press_model(press_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("press-model") / "model"
    recipe = Recipe(members=("texture",))
    train_model(find_labelled_samples(press_dataset), directory, recipe, recipe_name="texture", seed=0)
    return directory


@pytest.fixture(scope="session")
def detector(press_model):
    return Detector(press_model)


@pytest.fixture(scope="session")
def presentations(press_dataset):
    return [sample.load() for sample in find_labelled_samples(press_dataset)]


@pytest.fixture(scope="session")
def thermal_dataset(presentations, tmp_path_factory):
    """Clips without still views, in the shape of the paper's thermal sensor, with and without pressure."""
    directory = tmp_path_factory.mktemp("thermal")
    for index, presentation in enumerate(presentations):
        all_frames = presentation.press.frames
        for scenario, frames in (("pressure", all_frames[3::6]), ("ordinary", all_frames[:7])):
            clip = Clip(np.array([cv2.resize(frame[37:229, 77:212], (90, 128)) for frame in frames]))
            meta = structs.replace(
                presentation.meta, sensor="thermal", scenario=scenario, ppi=None, profile=None
            )
            save_presentation(Presentation({}, meta, clip), directory / scenario / str(index))
    return directory

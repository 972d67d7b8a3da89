"""Measure the default recipe on input unlike its training data, for docs/accuracy.md.

measure_generalisation.py sensors             simulated: a direct view alone, 40 live fingers, no spoofs
measure_generalisation.py altered MODEL DATA  DATA's live prints after alterations, and non-fingers
"""

import tempfile
from collections import Counter
from collections.abc import Callable
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import typer
from numpy.typing import ArrayLike

from raspireader_pad import Detector, Presentation
from raspireader_pad.datasets.finding import find_labelled_samples
from raspireader_pad.evaluation.metrics import accepted, teer
from raspireader_pad.imaging.transforms import convert_to_grey
from raspireader_pad.presentation import Image
from raspireader_pad.profile import reference_profile
from raspireader_pad.simulation import simulate
from raspireader_pad.training.pipeline import train_model
from raspireader_pad.training.recipes import load_recipe
from raspireader_pad.verdict import Verdict

app = typer.Typer(help=__doc__, add_completion=False)
OPAQUE_MATERIALS = ("playdoh", "crayola_magic", "paper", "gold_finger")
rng = np.random.default_rng(0)


@app.command()
def sensors(recipe: str = "default") -> None:
    print(
        "| Direct view alone, ppi not stated | Estimated ppi | TEER | BPCER | APCER |\n|---|---|---|---|---|"
    )
    for seed, (ppi, colour) in enumerate(product((400, 800, 1900), (True, False))):

        def render_direct_view(
            subject: int,
            impression: int,
            material: str | None,
            seed: int = seed,
            ppi: int = ppi,
            colour: bool = colour,
        ) -> Image:
            image = simulate(
                seed,
                subject=subject,
                finger=impression % 5,
                impression=impression,
                material=material,
                profile=reference_profile(ppi),
            ).views["direct"]
            return image if colour else convert_to_grey(image)

        with tempfile.TemporaryDirectory() as temporary_directory:
            for subject, impression in product(range(4), range(10)):
                directory = Path(temporary_directory, f"data/live/{subject}_{impression}")
                directory.mkdir(parents=True)
                cv2.imwrite(str(directory / "direct.bmp"), render_direct_view(subject, impression, None))
            model = Path(temporary_directory, "model")
            train_model(
                find_labelled_samples(Path(temporary_directory, "data")),
                model,
                load_recipe(recipe),
                recipe_name=recipe,
                seed=0,
            )
            detector = Detector(model)
        live, spoof = (
            np.array(
                [
                    detector.judge(
                        Presentation({"direct": render_direct_view(subject, impression, material)})
                    ).score
                    for subject in range(4, 24)
                    for impression, material in enumerate(materials)
                ],
                float,
            )
            for materials in ([None] * 4, OPAQUE_MATERIALS)
        )
        manifest = detector.model.manifest
        rates = (
            teer(live, spoof),
            1 - accepted(live, manifest.threshold).mean(),
            accepted(spoof, manifest.threshold).mean(),
        )
        name = f"{ppi} ppi, {'colour' if colour else 'grey'}"
        print(
            f"| {name} | {manifest.inputs['direct'].ppi:g} |",
            *(f"{rate:.1%} |" for rate in rates),
            flush=True,
        )


def apply_gaussian_blur(image: ArrayLike, sigma: float) -> ArrayLike:
    return cv2.GaussianBlur(np.asarray(image, np.float32), (0, 0), sigma)


def render_text(image: Image) -> Image:
    page, font_scale = np.full_like(image, rng.integers(150, 256)), rng.uniform(0.3, 0.8)
    for y in range(10, len(page), int(28 * font_scale)):
        line_text = "".join(rng.choice(list("abcdefghijkl mnopqrstuvw"), 90))
        cv2.putText(page, line_text, (0, y), cv2.FONT_HERSHEY_SIMPLEX, font_scale, (30,), 1, cv2.LINE_AA)
    return page


def render_grating(image: Image) -> ArrayLike:
    (y, x), angle = np.indices(image.shape), rng.uniform(0, np.pi)
    wave = np.sin((x * np.cos(angle) + y * np.sin(angle)) * 2 * np.pi / rng.uniform(6, 14))
    return 110 + rng.uniform(20, 90) * wave + rng.normal(0, 2, image.shape)


def render_synthetic_print(image: Image, demo_detector: Detector) -> ArrayLike:
    """Render a simulated print with the size and intensity range of `image`."""
    ridges = demo_detector.preprocess(simulate(0, subject=int(rng.integers(1000)))).processed_image
    cropped = cv2.warpAffine(ridges, np.eye(2, 3), image.shape[::-1], borderMode=cv2.BORDER_REPLICATE)
    return np.interp(cropped, (0, 255), np.percentile(image, (1, 99)))


@app.command()
def altered(model: Path, data: Path) -> None:
    detector, demo_detector = Detector(model), Detector("demo")
    alterations: dict[str, Callable[[Image], ArrayLike]] = {
        "Unaltered": lambda image: image,
        "10% darker": lambda image: image * 0.9,
        "JPEG, quality 95": lambda image: np.asarray(cv2.imdecode(cv2.imencode(".jpg", image)[1], 0)),
        "Blurred by 1 px": lambda image: apply_gaussian_blur(image, 1),
        "Median filter": lambda image: cv2.medianBlur(image, 5),
        "Black and white": lambda image: 20 + 150 * (image > np.asarray(apply_gaussian_blur(image, 5)) - 3),
        "Halftone": lambda image: apply_gaussian_blur(
            200 * (image > rng.integers(200, size=image.shape)), 0.8
        ),
        "Inverted": lambda image: 255 - image,
        "Grain of 8 grey levels": lambda image: image + rng.normal(0, 8, image.shape),
        "Low contrast": lambda image: 90 + 0.4 * image,
        "Noise": lambda image: rng.integers(256, size=image.shape),
        "Text": render_text,
        "Grating": render_grating,
        "Synthetic print": lambda image: render_synthetic_print(image, demo_detector),
    }
    live_images = [
        sample.load().views["processed"]
        for sample in find_labelled_samples(data)
        if sample.meta.label == "live"
    ]
    print(f"| Input | `live` verdicts in {len(live_images)} |\n|---|---|")
    for name, alter_image in alterations.items():
        images = (np.clip(alter_image(image), 0, 255).round().astype(np.uint8) for image in live_images)
        verdict_counts = Counter(
            detector.judge(Presentation({"processed": image})).verdict for image in images
        )
        print(f"| {name} | {verdict_counts[Verdict.LIVE]} |", flush=True)


if __name__ == "__main__":
    app()

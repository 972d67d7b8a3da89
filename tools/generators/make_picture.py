"""Redraw the README's picture: simulated fingers in each view, with the demo model's verdicts."""

from pathlib import Path

from matplotlib.figure import Figure

from raspireader_pad import Detector
from raspireader_pad.profile import View
from raspireader_pad.simulation import simulate

MATERIALS = (None, "ecoflex", "gelatin", "playdoh", "paper")
VIEW_LABELS: dict[View, str] = {"direct": "direct", "ftir": "FTIR", "processed": "for the matcher"}


def main() -> None:
    detector = Detector("demo")
    figure = Figure(figsize=(8, 4.9), layout="constrained")
    figure.supxlabel("Simulated fingers", fontsize="medium")
    columns = figure.subplots(len(VIEW_LABELS), len(MATERIALS), subplot_kw={"xticks": [], "yticks": []}).T
    for material, panels in zip(MATERIALS, columns, strict=True):
        presentation = simulate(0, subject=0, material=material)
        result, rectified_views = (
            detector.judge(presentation),
            detector.preprocess(presentation).rectified_views,
        )
        panels[0].set_title(
            f"{material or 'skin'}: {result.verdict}", color="green" if result else "firebrick"
        )
        for (view, label), panel in zip(VIEW_LABELS.items(), panels, strict=True):
            image = rectified_views[view].image
            panel.imshow(image[..., ::-1] if image.ndim == 3 else image, cmap="gray")
            panel.set_ylabel("" if material else label)
    figure.savefig(Path(__file__).parents[2] / "docs/simulated.jpg", dpi=110)


if __name__ == "__main__":
    main()

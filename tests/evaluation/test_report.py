import re
import shutil
from contextlib import closing

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from raspireader_pad.evaluation.report import build_det_polyline, project_det_point, render_report
from raspireader_pad.evaluation.summary import evaluate
from raspireader_pad.evaluation.trials import Trial

PHONE_VIEWPORT = {"width": 320, "height": 640}


@pytest.fixture(scope="module")
def page():
    executable_path = shutil.which("chromium")
    assert executable_path, "these tests need Debian's chromium"
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=executable_path)) as browser,
    ):
        yield browser.new_page(viewport=PHONE_VIEWPORT)


def test_det_axes_are_normal_deviates():
    # One deviate is a sixth of the axis, and y points down.
    assert project_det_point(0.5, 0.158655) == pytest.approx((58.3, 58.3))
    assert project_det_point(0, 1) == (0, 0)


def test_det_polyline_size_is_bounded():
    live, spoof = np.random.default_rng(0).normal([[0], [2]], 1, (2, 100_000))
    assert 500 < len(build_det_polyline(live, spoof).split()) <= 2001


def test_report_renders_in_a_browser_and_escapes_names(cli, page, tmp_path):
    material = "<script>document.title='ran'</script><img src=x>"
    scores_path, report_path = tmp_path / "scores.csv", tmp_path / "report.html"
    scores_path.write_text(f"score,label,material\n0.1,live,\n,live,\n0.3,spoof,{material}\n0.9,spoof,glue\n")
    cli("evaluate", "--scores", scores_path, "--threshold", 0.5, "--report", report_path)

    page.goto(report_path.as_uri())
    dom = page.content()

    assert "<title>Spoof detection on scores.csv</title>" in dom
    assert page.locator("#materials tbody th").all_inner_texts() == [material, "glue"]
    assert page.locator("#summary").inner_text().startswith("Not fit for a door: it accepts 100.0% of spoofs")
    assert not re.search(r"<(script|img|link|iframe|image)\b|url\(|@import|https?:", dom)
    assert len(re.findall(r'<polyline class="(?:fused|live|spoof)" points="\d', dom)) == 3
    assert "Unjudged: 1 of 4" in dom


def test_report_opens_with_the_summary_and_no_table_overflows_a_phone(page):
    rng = np.random.default_rng(0)
    materials = [None, "a_material_with_a_long_name_and_no_spaces", *(f"glue{index}" for index in range(9))]
    trials = [
        Trial(score, "spoof" if material else "live", material, str(index), {"texture_curvature": score})
        for material in materials
        for index, score in enumerate(rng.normal(0.6 if material else 0.2, 0.05, 100).tolist())
    ]
    evaluation = evaluate(trials, threshold=0.5, fdr=0.002, weights={"texture_curvature": 1})
    page.set_content(render_report(evaluation, trials).decode())
    assert page.locator("h1 + p").inner_text().startswith("Fit for a door: it accepts")
    overflows = page.locator("html, .scroll").evaluate_all(
        "all => all.map(e => e.scrollWidth - e.clientWidth)"
    )
    assert overflows == [0] * 6

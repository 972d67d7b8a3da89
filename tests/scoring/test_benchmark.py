import json

import pytest
from msgspec.structs import replace

from raspireader_pad import Detector
from raspireader_pad.imaging.preprocessing import preprocess_presentation
from raspireader_pad.imaging.specs import ViewSpec, build_region_crop_spec
from raspireader_pad.setup.benchmark import simulate_benchmark_input


def test_bench_reports_every_member_and_the_total(cli):
    report = json.loads(cli("bench", "--model", "demo", "--runs", "2", "--json").stdout)
    stages = {stage["name"]: stage for stage in report["stages"]}
    multiply_adds = {member.name: member.multiply_adds for member in Detector("demo").model.manifest.members}
    assert {name: stages[name]["multiply_adds"] for name in multiply_adds} == multiply_adds
    assert stages["verdict"]["multiply_adds"] == sum(multiply_adds.values())
    assert all(stage["median_ms"] > 0 and stage["peak_mb"] > 20 for stage in stages.values())
    assert report["simulated"]


@pytest.mark.parametrize(
    ("view", "colour", "ppi"), [("processed", False, 500), ("direct", True, 900), ("ftir", False, 1900)]
)
def test_benchmark_input_is_simulated_without_a_profile(view, colour, ppi):
    inputs = {view: ViewSpec(colour=colour, ppi=ppi, min_size=(300, 300), max_size=(300, 300))}
    demo_manifest = Detector("demo").model.manifest
    member = replace(demo_manifest.members[0], crop=build_region_crop_spec(view))
    manifest = replace(demo_manifest, inputs=inputs, profile=None, members=[member])
    assert preprocess_presentation(simulate_benchmark_input(manifest), inputs, None).contact_mask.mean() > 0.2

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import pytest
from support.models import write_manifest_and_checksums

from raspireader_pad import Detector, Presentation, config, load_presentation
from raspireader_pad.datasets.storage import save_presentation
from raspireader_pad.errors import ModelError
from raspireader_pad.scoring.model import locate_model
from raspireader_pad.simulation import MATERIALS, simulate


@pytest.fixture(scope="module")
def demo_detector():
    return Detector("demo")


@pytest.fixture
def model_copy(tmp_path):
    return shutil.copytree(locate_model("demo"), tmp_path / "model")


def rewrite_manifest(directory, mutate):
    manifest = json.loads((directory / "manifest.json").read_text())
    mutate(manifest)
    write_manifest_and_checksums(directory, manifest)
    return directory


def test_demo_model_separates_unseen_simulated_fingers_from_every_material(demo_detector):
    live = [demo_detector.judge(simulate(7, subject=index)) for index in range(20)]
    spoofs = [
        demo_detector.judge(simulate(7, subject=index, material=name)) for index, name in enumerate(MATERIALS)
    ]
    assert sum(map(bool, live)) >= 19
    assert [result.verdict for result in spoofs] == ["spoof"] * 12
    assert all(result.simulated and (result.image is None) != bool(result) for result in live + spoofs)


def test_result_image_is_the_scored_view(demo_detector):
    presentation = simulate(7, subject=0)
    image = cv2.imdecode(
        np.frombuffer(demo_detector.judge(presentation).image, np.uint8), cv2.IMREAD_UNCHANGED
    )
    assert np.array_equal(image, demo_detector.preprocess(presentation).processed_image)
    with_stored_view = Presentation(
        {**presentation.views, "processed": np.zeros((267, 290), np.uint8)}, presentation.meta
    )
    assert demo_detector.judge(with_stored_view).image == demo_detector.judge(presentation).image


def test_demo_model_is_small_and_weights_every_member(demo_detector):
    members = demo_detector.model.manifest.members
    assert {member.crop.view for member in members} == {"direct", "ftir", "processed"}
    assert all(member.weight or member.live_only_weight for member in members)
    assert sum(path.stat().st_size for path in locate_model("demo").iterdir()) < 5_000_000
    assert sum(member.multiply_adds for member in members) <= 500e6


def test_original_software_directory_is_scored_with_the_reference_profile(demo_detector, tmp_path):
    presentation = simulate(7, subject=2)
    cv2.imwrite(str(tmp_path / "color.png"), presentation.views["direct"])
    cv2.imwrite(str(tmp_path / "ftir.png"), presentation.views["ftir"])
    cv2.imwrite(str(tmp_path / "matching.png"), demo_detector.preprocess(presentation).processed_image)
    assert demo_detector.judge(load_presentation(tmp_path)).score == demo_detector.judge(presentation).score


@pytest.mark.parametrize("view", ["direct", "ftir"])
def test_non_finger_view_is_never_live(demo_detector, view):
    presentation = simulate(7, subject=0)
    shape = presentation.views[view].shape
    stripes = np.broadcast_to((127 + 100 * np.sin(np.arange(shape[1]) / 5.5))[:, None], shape)
    for image in np.random.default_rng(0).integers(256, size=shape), stripes, np.zeros(shape):
        result = demo_detector.judge(
            replace(presentation, views={**presentation.views, view: image.astype(np.uint8)})
        )
        assert result.verdict != "live"
        assert result.image is None


def test_nan_member_score_is_a_fault(model_copy):
    onnx = pytest.importorskip("onnx")
    graph = onnx.load(model_copy / "texture_direct.onnx")
    # The modified graph passes its test vector, and returns NaN for input with a lower mean than the vector.
    next(node for node in graph.graph.node if "logits" in node.output).output[0] = "finite_logits"
    make_node, make_tensor = onnx.helper.make_node, onnx.numpy_helper.from_array
    graph.graph.initializer.extend(
        [make_tensor(np.float32(127), "mid_grey"), make_tensor(np.float32(1e-9), "epsilon")]
    )
    graph.graph.node.extend([
        make_node("Cast", ["crops"], ["pixels"], to=1),
        make_node("ReduceMean", ["pixels"], ["pixel_mean"], keepdims=0),
        make_node("Sub", ["pixel_mean", "mid_grey"], ["excess"]),
        make_node("Sqrt", ["excess"], ["root"]),
        make_node("Mul", ["root", "epsilon"], ["zero_or_nan"]),
        make_node("Add", ["finite_logits", "zero_or_nan"], ["logits"]),
    ])  # fmt: skip
    onnx.save(graph, model_copy / "texture_direct.onnx")
    presentation = simulate(7, subject=0)
    darker_views = {**presentation.views, "direct": presentation.views["direct"] // 2}
    result = Detector(rewrite_manifest(model_copy, lambda _: None)).judge(
        replace(presentation, views=darker_views)
    )
    assert (result.verdict, result.reason, result.score) == ("fault", "model_error", None)


def test_modified_or_missing_model_file_is_rejected(model_copy):
    for path in sorted(model_copy.iterdir()):
        content = path.read_bytes()
        path.write_bytes(content[:10] + bytes([content[10] ^ 1]) + content[11:])
        with pytest.raises(ModelError, match="checksum"):
            Detector(model_copy)
        path.unlink()
        with pytest.raises(ModelError, match=path.name):
            Detector(model_copy)
        path.write_bytes(content)


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda manifest: manifest.update(format=3, members="new"), "model format 3"),
        (lambda manifest: manifest.update(threshold=1), "threshold"),
        (lambda manifest: manifest["members"][0].update(test_logit=99), "fails its test vector"),
        (lambda manifest: manifest["members"][0].update(name="../vae"), "name"),
        (lambda manifest: manifest["members"][0]["crop"].update(count=2), "fails its test vector"),
        (lambda manifest: [member.update(weight=0) for member in manifest["members"]], "weight"),
    ],
)
def test_invalid_manifest_is_rejected(model_copy, mutate, message):
    with pytest.raises(ModelError, match=message):
        Detector(rewrite_manifest(model_copy, mutate))


def test_scoring_imports_no_training_library_and_disables_telemetry(tmp_path):
    save_presentation(simulate(7, subject=0), tmp_path / "finger")
    program = """if True:
        import os, sys
        from raspireader_pad import Detector, load_presentation
        result = Detector("demo").judge(load_presentation("finger"))
        print(result.verdict, os.environ["ORT_DISABLE_TELEMETRY"])
        print(*{"torch", "sklearn", "scipy", "matplotlib"} & sys.modules.keys())"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env={}, text=True)
    assert output.split() == ["live", "1"]


def test_default_model_is_read_from_the_configured_state_directory(demo_detector, model_copy, monkeypatch):
    config_path = model_copy.parent / "config.toml"
    config_path.write_text(f'state_dir = "{model_copy.parent}"')
    monkeypatch.setattr(config, "DEFAULT_CONFIG", config_path)
    assert Detector().model.digest == demo_detector.model.digest


@pytest.mark.parametrize("material", [None, "playdoh"])
def test_thread_count_does_not_change_the_result(demo_detector, material):
    presentation = simulate(7, subject=1, material=material)
    serial, parallel = demo_detector.judge(presentation), Detector("demo", threads=4).judge(presentation)
    assert (serial.score, list(serial.scores.items()), serial.image) == (
        parallel.score,
        list(parallel.scores.items()),
        parallel.image,
    )


@pytest.mark.parametrize("view", ["direct", "ftir"])
def test_saturated_view_is_too_bright(demo_detector, view):
    presentation = simulate(7, subject=1)
    presentation.views[view][:] = 255
    assert demo_detector.judge(presentation).reason == "too_bright"


def test_worker_thread_can_judge_after_the_main_thread_exits():
    program = """
import threading
from raspireader_pad import Detector
from raspireader_pad.simulation import simulate
detector, presentation = Detector("demo", threads=2), simulate(7, subject=1, material="playdoh")
def judge_after_main_thread():
    threading.main_thread().join()
    print(detector.judge(presentation).verdict)
threading.Thread(target=judge_after_main_thread).start()
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "spoof\n"

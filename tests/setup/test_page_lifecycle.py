"""A reader's whole life on the setup page, with fake cameras, a real daemon and real training."""

import re

from playwright.sync_api import expect
from support.daemon import run_daemon
from support.page import check_layout, click_button, expect_confirmation, save_plan, serve_page
from support.reader import FakeReaderHardware, wait_until
from support.targets import render_target

from raspireader_pad.config import load_config
from raspireader_pad.readers.configuration import get_profile_path, read_profile
from raspireader_pad.scoring.model import Model
from raspireader_pad.service.captures import find_kept_captures, get_captures_directory
from raspireader_pad.simulation import touch

PERSON_COUNT = 4


def test_blank_reader_serves_a_model_and_then_a_reviewed_one(page, config_file, tmp_path):
    config_file.write_text(config_file.read_text() + '[captures]\nkeep = "all"\n')
    config, directory, recipe = load_config(config_file), tmp_path / "captures", tmp_path / "quick.toml"
    kept_directory = get_captures_directory(config.state_dir)
    recipe.write_text('members = ["texture"]')

    def request_verdict(**finger):
        wait_until(lambda: client.status(30).ready)
        hardware.queue_fingers(touch(11, **finger))
        return client.verify(60)

    with FakeReaderHardware() as hardware, run_daemon(config, wait_for_model=True) as client:
        with serve_page(config_file, directory, str(recipe)) as get_link:
            page.goto(get_link())
            adjust_cameras(page, hardware, get_profile_path(config.state_dir))
            collect_people(page, hardware)
            click_button(page, "4 Train")
            click_button(page, "Start training")
            expect(page.locator("#training-state")).to_contain_text("so far")
            check_layout(page, "training")
            page.context.set_offline(True)
            expect(page.get_by_role("alert")).to_contain_text("Cannot connect")
            page.context.set_offline(False)
            first_model = install_trained_model(page, directory, "first")
            results = [request_verdict(subject=0, impression=5, material=name) for name in (None, "playdoh")]
            assert [(result.verdict, result.model) for result in results] == [
                ("live", first_model.digest),
                ("spoof", first_model.digest),
            ]
            wait_until(lambda: len(find_kept_captures(kept_directory)) == 2)

        with serve_page(config_file, directory, str(recipe)) as get_link:  # a later visit
            page.goto(get_link())
            click_button(page, "2 Geometry")
            expect(page.locator("#geometry-result tbody tr")).to_have_count(2)
            review_captures(page)
            click_button(page, "Train again")
            click_button(page, "Start training")
            expect(page.locator("#training-state")).to_contain_text("so far")
            second_model = install_trained_model(page, directory, "second")
            assert len(second_model.training_digests - first_model.training_digests) == 2
            assert request_verdict(subject=1, impression=6).model == second_model.digest

            click_button(page, "Roll back")
            expect_confirmation(page, f"Rolled back to {first_model.digest}, and the daemon is serving it")
            assert client.status(30).model == first_model.digest
            click_button(page, "6 Test")
            click_button(page, "Take the cameras")
            hardware.queue_fingers(touch(11, subject=2, impression=7, material="playdoh"))
            click_button(page, "Get a verdict")
            expect(page.locator("#test-result .verdict")).to_contain_text("spoof")


def adjust_cameras(page, hardware, profile_path):
    expect(page.locator("#guidance")).to_contain_text("Lay the wet target")
    click_button(page, "Focus automatically")
    expect(page.get_by_role("alert")).to_contain_text("No camera has a focus motor")
    hardware.place_finger(touch(11, subject=0))
    click_button(page, "Expose automatically")
    expect_confirmation(page, "Saved the exposures")
    exposure_us = read_profile(profile_path).cameras["ftir"].exposure_us
    expect(page.get_by_label("FTIR exposure")).to_have_value(f"{exposure_us / 1000:g}")
    expect(page.locator("output.exposure")).to_have_text(["good", "good"])
    check_layout(page, "cameras")

    hardware.show_frames(**{view: render_target(hardware.profile, view) for view in hardware.profile.views})
    click_button(page, "2 Geometry")
    with page.expect_download() as download:
        click_button(page, "Download the target")
    assert download.value.path().read_bytes().startswith(b"%PDF")
    click_button(page, "Measure and save")
    expect_confirmation(page, "Saved the geometry")
    expect(page.locator("#geometry-result")).to_contain_text(re.compile(r"views agree to 0\.\d\d px"))
    expect(page.locator("polygon").last).not_to_have_attribute("points", "")
    check_layout(page, "geometry")
    hardware.lift_finger()


def collect_people(page, hardware):
    click_button(page, "3 Collect")
    expect(page.locator("#guidance")).to_contain_text("Place a finger")
    save_plan(page, fingers=1, impressions=2, materials="playdoh")
    for subject in range(PERSON_COUNT):
        click_button(page, "New person")
        for material in None, "playdoh":
            hardware.queue_fingers(
                *(touch(11, subject=subject, impression=index, material=material) for index in range(2))
            )
            click_button(page, "Capture")
            expect_confirmation(page, f"Saved: {material or 'live'}")
    expect(page.locator("#next-step")).to_contain_text("Complete")


def install_trained_model(page, directory, name):
    expect(page.locator("#training-state")).to_contain_text(re.compile("finished|failed"), timeout=300_000)
    assert "Training finished. Fit for a door" in page.locator("#training-state").inner_text()
    check_layout(page, f"trained-{name}")
    model = Model.read(directory.with_suffix(".candidate") / "model")
    click_button(page, "Compare and install")
    if name == "second":
        expect(page.locator("#model-comparison th")).to_have_text(["", "Current", "New"])
        expect(page.locator("#new-capture-errors")).to_contain_text("0 of 1 live fingers and accepts 0 of 1")
    check_layout(page, f"install-{name}")
    click_button(page, "Install the new model")
    expect_confirmation(page, f"Installed {model.digest}, and the daemon is serving it")
    check_layout(page, f"installed-{name}")
    return model


def review_captures(page):
    """Label the two kept captures, newest first, after one mistake that is undone."""

    def label_capture(label, material=None):
        page.get_by_role("combobox", name="Label").select_option(label)
        if material:
            page.get_by_role("combobox", name="Material").fill(material)
        page.get_by_role("combobox", name="Pseudonym").select_option(index=2)
        click_button(page, "Add to the collection")
        expect_confirmation(page, f"Added as {label}")

    click_button(page, "7 Review")
    expect(page.locator("#kept-result .verdict.spoof")).to_be_visible()
    check_layout(page, "review")
    label_capture("spoof", "playdoh")
    label_capture("spoof")
    click_button(page, "Undo the last label")
    expect_confirmation(page, "Undid the labelling")
    label_capture("live")
    expect(page.locator("#review-empty")).to_be_visible()
    check_layout(page, "reviewed")

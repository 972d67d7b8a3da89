// The header, and the Cameras and Geometry panels.
import {
  VIEW_NAMES, cloneTemplate, createElement, createTableRow, createTaskHandler, findElement, formatSentence,
  refreshAfter, sendRequest, setAvailable, setMessage, showConfirmation,
} from "./common.js";
import { resetPeakFocus } from "./preview.js";

const MM_PER_PX = 25.4 / 500;
const exposureFormsByView = new Map();

// Shows a saved value only when it changes, so that an unsaved edit survives a refresh.
function renderSavedValue(input, value) {
  if (input.defaultValue !== String(value)) input.value = input.defaultValue = value;
}

export async function refreshReader() {
  const reader = await sendRequest("GET", "/api/reader");
  const { is_camera, is_adjustable, has_geometry, profile, model, model_simulated, model_error } = reader;
  findElement("#reader-summary").textContent = [
    `${reader.reader} reader`,
    has_geometry ? `${Math.round(profile.ppi)} ppi` : "geometry not measured",
    model ? `model ${model}` : "no model",
  ].join(" · ");
  const warning = !is_camera ? "These are not the real cameras" : model_simulated && "The model is simulated";
  setMessage(findElement("#simulation-warning"), warning ? `${warning}, so verdicts say nothing about real fingers.` : null);
  setMessage(findElement("#model-error"), model_error && formatSentence(model_error));
  findElement("#lease-bar").hidden = !is_camera;
  for (const notice of document.querySelectorAll(".no-camera-notice")) notice.hidden = is_adjustable;
  const cameras = is_adjustable ? Object.entries(profile.cameras) : [];
  findElement("#swap-cameras").hidden = cameras.length < 2;
  cameras.forEach(renderExposureForm);
  renderGeometry(reader);
  setAvailable(findElement("#run-test"), model);
  for (const button of document.querySelectorAll(".requires-camera")) setAvailable(button, is_adjustable);
}

function renderExposureForm([view, { exposure_us, gain }]) {
  if (!exposureFormsByView.has(view)) exposureFormsByView.set(view, createExposureForm(view));
  const form = exposureFormsByView.get(view);
  findElement("span", form).textContent = `${VIEW_NAMES[view]} exposure, ms${gain === 1 ? "" : ` (gain ${gain})`}`;
  renderSavedValue(findElement("input", form), exposure_us / 1000);
}

function createExposureForm(view) {
  const form = findElement("#exposure-forms").appendChild(cloneTemplate("exposure-template"));
  form.onsubmit = createTaskHandler(() => {
    const exposure_us = Math.round(1000 * findElement("input", form).valueAsNumber);
    const confirmation = `Saved: ${VIEW_NAMES[view]} exposure ${exposure_us / 1000} ms.`;
    return adjustCameras("/api/exposure", confirmation, { view, exposure_us });
  });
  return form;
}

function renderGeometry({ is_adjustable, has_geometry, profile, measurement }) {
  const { width_mm, height_mm } = findElement("#geometry-form").elements;
  profile?.platen_size.forEach((side, axis) => renderSavedValue([width_mm, height_mm][axis], (side * MM_PER_PX).toFixed(2)));
  const container = findElement("#geometry-result");
  const fits = Object.entries((has_geometry && measurement?.views) || {});
  const distance = measurement?.between_views_px?.toFixed(2);
  let summary = `Saved.${distance ? ` The two views agree to ${distance} px.` : ""} A pixel is 0.05 mm.`;
  if (!has_geometry) summary = "Not measured for the current cameras and focus.";
  else if (!fits.length) summary = "The profile has a geometry, but no record of its residual. Measure again to see it.";
  container.hidden = !is_adjustable;
  Object.assign(findElement("p", container), { textContent: summary, className: `banner ${fits.length ? "success" : ""}` });
  findElement("table", container).hidden = !fits.length;
  findElement("tbody", container).replaceChildren(...fits.map(([view, fit]) => createTableRow(
    VIEW_NAMES[view], fit.ppi.map(Math.round).join("×"), fit.corners,
    fit.residual_px.toFixed(2), fit.worst_px.toFixed(2),
  )));
}

async function adjustCameras(path, confirmation, body) {
  await refreshAfter(sendRequest("POST", path, body), refreshReader);
  resetPeakFocus();
  showConfirmation(confirmation);
}

async function swapCameras() {
  if (confirm("Swap the cameras’ roles? The geometry must then be measured again.")) {
    await adjustCameras("/api/swap", "Swapped the cameras. Measure the geometry again.");
  }
}

async function downloadTarget() {
  const href = URL.createObjectURL(await sendRequest("GET", "/target.pdf"));
  createElement("a", { href, download: "raspireader-target.pdf" }).click();
}

async function calibrateGeometry() {
  const fields = [...new FormData(findElement("#geometry-form"))].map(([name, value]) => [name, Number(value)]);
  await adjustCameras("/api/geometry", "Saved the geometry.", Object.fromEntries(fields));
  findElement("#geometry-result").scrollIntoView({ block: "nearest" });
}

findElement("#reset-focus").onclick = resetPeakFocus;
findElement("#auto-focus").onclick = createTaskHandler(() => adjustCameras("/api/focus", "Saved the focus."));
findElement("#auto-exposure").onclick = createTaskHandler(() => adjustCameras("/api/auto-exposure", "Saved the exposures."));
findElement("#swap-cameras").onclick = createTaskHandler(swapCameras);
findElement("#download-target").onclick = createTaskHandler(downloadTarget);
findElement("#geometry-form").onsubmit = createTaskHandler(calibrateGeometry);

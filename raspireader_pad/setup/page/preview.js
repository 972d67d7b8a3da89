// The live preview: camera views, focus and exposure meters, and placement guidance.
import { VIEW_NAMES, cloneTemplate, findElement, formatSentence, sendRequest, setMessage, waitFor } from "./common.js";

const POLL_INTERVAL_MS = 150;
const RETRY_INTERVAL_MS = 1500;
const EXPOSURE_LABELS = { dark: "too dark", good: "good", bright: "too bright" };
const figuresByView = new Map();
const peakFocusByView = new Map();

export const resetPeakFocus = () => peakFocusByView.clear();

export async function pollPreview() {
  for (;;) {
    let delayMs = POLL_INTERVAL_MS;
    try {
      if (!document.hidden && findElement("#preview").checkVisibility()) {
        const query = findElement(".panel:not([hidden])").dataset.preview === "target" ? "?target" : "";
        renderPreview(await sendRequest("GET", `/api/views${query}`));
      }
    } catch (error) {
      if (error.isUnauthorized) return;
      setGuidance(error.message);
      findElement("#views").classList.add("stale");
      delayMs = RETRY_INTERVAL_MS;
    }
    await waitFor(delayMs);
  }
}

function setGuidance(text) {
  setMessage(findElement("#guidance"), formatSentence(text));
}

function renderPreview({ views, guidance }) {
  const isBusy = !findElement("#task-bar").hidden;
  findElement("#views").classList.toggle("stale", isBusy);
  setGuidance(isBusy ? "the preview is paused" : guidance);
  for (const [name, view] of Object.entries(views)) renderView(name, view);
}

function renderView(name, { image, size, metrics, platen_outline }) {
  const container = findElement("#views");
  if (!figuresByView.has(name)) figuresByView.set(name, container.appendChild(cloneTemplate("view-template")));
  const figure = figuresByView.get(name);
  const peakFocus = Math.max(peakFocusByView.get(name) ?? 0.1, metrics.focus);
  peakFocusByView.set(name, peakFocus);
  findElement("figcaption", figure).textContent = VIEW_NAMES[name];
  Object.assign(findElement("img", figure), { src: image, alt: `The ${VIEW_NAMES[name]} view` });
  container.style.setProperty("--aspect-ratio", size.join(" / "));
  findElement("svg", figure).setAttribute("viewBox", `0 0 ${size.join(" ")}`);
  findElement("polygon", figure).setAttribute("points", (platen_outline ?? []).join(" "));
  findElement("meter.focus", figure).value = metrics.focus / peakFocus;
  findElement("output.focus", figure).value = `${metrics.focus.toFixed(0)}, best ${peakFocus.toFixed(0)}`;
  // A meter element is green only while its value does not exceed `high`.
  Object.assign(findElement("meter.exposure", figure), {
    value: metrics.brightness,
    high: Number(metrics.exposure === "good"),
  });
  Object.assign(findElement("output.exposure", figure), {
    value: EXPOSURE_LABELS[metrics.exposure],
    className: `exposure ${metrics.exposure}`,
  });
}

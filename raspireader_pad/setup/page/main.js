// The entry point: sign-in, navigation, the lease on the cameras, and the Test panel.
import { refreshProgress } from "./collection.js";
import {
  clearMessages, createTaskHandler, findElement, sendRequest, setMessage, showConfirmation, showError,
} from "./common.js";
import { refreshComparison, refreshModels } from "./models.js";
import { pollPreview } from "./preview.js";
import { refreshReader } from "./reader.js";
import { refreshReview } from "./review.js";
import { pollStatus, runCapture, statusEvents } from "./status.js";
import { createVerdict } from "./verdict.js";

const REFRESH_BY_PANEL = { collect: refreshProgress, train: refreshModels, install: refreshComparison, review: refreshReview };
let areCamerasReleased = false;

// The token is in the URL fragment, which is not sent to servers, so a link preview cannot consume it.
async function signIn() {
  const token = location.hash.slice(1);
  if (!token) return;
  history.replaceState(null, "", "/");
  sessionStorage.sessionKey = (await sendRequest("POST", "/session", { token })).key;
}

async function runTestCapture() {
  const container = findElement("#test-result");
  container.replaceChildren();
  container.append(createVerdict(await runCapture("test", "/api/test")));
  findElement(".verdict", container).scrollIntoView({ block: "center" });
}

async function toggleLease() {
  const isReleasing = !areCamerasReleased;
  await sendRequest("POST", isReleasing ? "/api/release" : "/api/acquire");
  renderLease(isReleasing);
  showConfirmation(isReleasing ? "Returned the cameras to the daemon." : "Took the cameras from the daemon.");
}

function renderLease(isReleased) {
  areCamerasReleased = isReleased;
  setMessage(findElement("#lease-state"), isReleased ? "The daemon has the cameras." : "This page has the cameras: kiosks get no verdicts.");
  setMessage(findElement("#toggle-lease"), isReleased ? "Take the cameras" : "Return the cameras");
  findElement("#preview").hidden = isReleased || !findElement(".panel:not([hidden])").dataset.preview;
}

const refreshPanel = () => Promise.all([refreshReader(), REFRESH_BY_PANEL[sessionStorage.panel]?.()]);

function selectPanel(name) {
  sessionStorage.panel = name;
  for (const button of document.querySelectorAll("nav button")) {
    button.ariaCurrent = button.dataset.panel === name;
    findElement(`#${button.dataset.panel}-panel`).hidden = button.dataset.panel !== name;
  }
  renderLease(areCamerasReleased);
  return refreshPanel();
}

function createNavigationHandler(name) {
  return () => {
    clearMessages();
    findElement(`nav [data-panel=${name}]`).focus();
    selectPanel(name).catch(showError);
  };
}

async function initializePage() {
  await signIn();
  await refreshReader();
  findElement("main").hidden = false;
  pollStatus();
  pollPreview();
  selectPanel(sessionStorage.panel ?? "cameras").catch(showError);
}

for (const button of document.querySelectorAll("nav button")) button.onclick = createNavigationHandler(button.dataset.panel);
findElement("#show-result").onclick = createNavigationHandler("install");
findElement("#train-again").onclick = createNavigationHandler("train");
findElement("#toggle-lease").onclick = createTaskHandler(toggleLease);
findElement("#run-test").onclick = createTaskHandler(runTestCapture);
findElement("#messages").onclick = ({ target }) => target.matches(".banner") && clearMessages();
statusEvents.addEventListener("status", ({ detail }) => renderLease(detail.is_released));
statusEvents.addEventListener("stale", () => refreshPanel().catch(showError));
window.onhashchange = () => location.reload();

createTaskHandler(initializePage)();

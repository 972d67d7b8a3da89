// Polls the server's status, shows any running task, and sends the heartbeats that keep a capture alive.
import { findElement, formatSentence, sendRequest, setMessage, showConfirmation, showError, waitFor } from "./common.js";

const CAPTURE_POLL_INTERVAL_MS = 60;  // two heartbeats confirm a capture
const POLL_INTERVAL_MS = 400;
const TIMEOUT_MS = 3000;  // the server's timeout for heartbeats
let activeCapture = null;
let displayedNotice = null;
let wakePoller = () => {};

// Emits "status" with each response, and "stale" when the server's state may have changed unseen.
export const statusEvents = new EventTarget();

// Posts a capture request. The server saves its result only if this page still sends heartbeats afterwards.
export async function runCapture(prompt, path, body) {
  activeCapture = { id: crypto.randomUUID(), prompt, controller: new AbortController() };
  renderTask(null);
  wakePoller();
  try {
    return await sendRequest("POST", path, { ...body, capture_id: activeCapture.id }, activeCapture.controller.signal);
  } catch (error) {
    throw error.isDisconnected ? createInterruption("the connection dropped") : error;
  } finally {
    activeCapture = null;
    renderTask(null);
  }
}

function createInterruption(cause) {
  const error = new Error(`the capture was stopped because ${cause}; no finger placed from now on is saved`);
  return Object.assign(error, { isInterruption: true });
}

const interruptCapture = (cause) => activeCapture?.controller.abort(createInterruption(cause));

function renderTask(task) {
  const prompt = activeCapture?.prompt ?? task?.prompt;
  const hint = task?.hint ? `: ${task.hint.replaceAll("_", " ")}` : "";
  const origin = !activeCapture && task?.is_capture ? " (a capture started earlier, or on another page)" : "";
  findElement("#task-bar").hidden = !prompt;
  findElement("#cancel-capture").hidden = !(activeCapture || task?.is_capture);
  setMessage(findElement("#task-prompt"), prompt && formatSentence(prompt + hint + origin));
}

export async function pollStatus() {
  let [wasDisconnected, hadForeignTask] = [false, false];
  for (;;) {
    const capture = activeCapture;
    try {
      const query = capture ? `?capture_id=${capture.id}` : "";
      const status = await sendRequest("GET", `/api/status${query}`, undefined, AbortSignal.timeout(TIMEOUT_MS));
      setMessage(findElement("#connection-error"), null);
      if (capture === activeCapture) renderTask(status.task);
      if (status.notice && status.notice !== displayedNotice) {
        showConfirmation(`Not saved. ${formatSentence(status.notice)}`, "");
      }
      displayedNotice = status.notice;
      statusEvents.dispatchEvent(new CustomEvent("status", { detail: status }));
      if (wasDisconnected || (hadForeignTask && !status.task)) statusEvents.dispatchEvent(new Event("stale"));
      [wasDisconnected, hadForeignTask] = [false, !capture && status.task?.is_capture];
    } catch (error) {
      interruptCapture(error.isUnauthorized ? "a new link replaced this page" : "the connection dropped");
      await waitFor(0);  // the interruption's message must not replace this one
      renderTask(null);
      showError(error);
      if (error.isUnauthorized) return;
      wasDisconnected = true;
    }
    const wakeUp = new Promise((resolve) => { wakePoller = resolve; });
    await Promise.race([wakeUp, waitFor(activeCapture ? CAPTURE_POLL_INTERVAL_MS : POLL_INTERVAL_MS)]);
  }
}

findElement("#cancel-capture").onclick = () => sendRequest("POST", "/api/cancel").catch((error) => {
  interruptCapture("it was cancelled");
  showError(error);
});
// A hidden page, as on a locked phone, displays no prompt.
document.addEventListener("visibilitychange", () => {
  if (!(document.hidden && activeCapture)) return;
  sendRequest("POST", "/api/cancel").catch(showError);
  interruptCapture("the page was hidden");
});

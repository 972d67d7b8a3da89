// DOM and HTTP utilities. Text from the server is inserted only as text nodes, never as markup.

const DOUBLE_TAP_MS = 300;  // a touch screen reports a double tap as two single clicks
export const VIEW_NAMES = { direct: "Direct", ftir: "FTIR", processed: "Processed" };

export const findElement = (selector, root = document) => root.querySelector(selector);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function createTableRow(...cells) {
  return createElement("tr", {}, ...cells.map((cell) => createElement("td", {}, cell)));
}

export function cloneTemplate(id) {
  return findElement(`template#${id}`).content.firstElementChild.cloneNode(true);
}

export function formatSentence(text) {
  return text[0].toUpperCase() + text.slice(1) + (text.endsWith(".") ? "" : ".");
}

// Hides `element` if `text` is empty.
export function setMessage(element, text) {
  element.hidden = !text;
  // A screen reader announces every assignment, even of identical text.
  if (element.textContent !== (text ?? "")) element.textContent = text ?? "";
}

export const formatPercent = (fraction) => `${(100 * fraction).toFixed(1)}%`;
export const waitFor = (delayMs) => new Promise((resolve) => setTimeout(resolve, delayMs));

export async function sendRequest(method, path, body, signal) {
  const headers = { Authorization: `Bearer ${sessionStorage.sessionKey}` };
  const options = { method, headers, signal, body: JSON.stringify(body), keepalive: path === "/api/cancel" };
  const response = await fetch(path, options).catch(() => {
    if (signal?.reason?.isInterruption) throw signal.reason;
    const error = new Error("cannot connect to the reader; check that setup and the tunnel are still running");
    throw Object.assign(error, { isDisconnected: true });
  });
  if (!response.ok) {
    const error = new Error((await response.json()).error);
    throw Object.assign(error, { isUnauthorized: response.status === 401 });
  }
  return response.headers.get("Content-Type") === "application/json" ? response.json() : response.blob();
}

export function showError(error) {
  // The next successful poll clears a connection error.
  setMessage(findElement(error.isDisconnected ? "#connection-error" : "#error-message"), formatSentence(error.message));
  if (error.isUnauthorized) findElement("main").hidden = findElement("#task-bar").hidden = true;
}

export function showConfirmation(text, severityClass = "success") {
  const banner = findElement("#confirmation");
  setMessage(banner, text);
  banner.className = `banner ${severityClass}`;
}

export function showErasure(subject, exports) {
  const reminder = exports.length ? ` Erase the exported copies too: ${exports.join(", ")}.` : "";
  showConfirmation(`Erased ${subject}.${reminder}`, exports.length ? "" : "success");
}

export function clearMessages() {
  setMessage(findElement("#error-message"), null);
  showConfirmation(null);
}

// Also refreshes after a failure, whose cause may be a stale page. The first error is the one thrown.
export async function refreshAfter(promise, refresh) {
  await promise.catch(async (error) => {
    await refresh().catch(showError);
    throw error;
  });
  await refresh();
}

let isTaskRunning = false;

// A button gets `aria-disabled`, because `disabled` would take the keyboard focus from it.
function updateTaskControls() {
  for (const control of document.querySelectorAll(".task-control")) {
    const isDisabled = isTaskRunning || control.hasAttribute("data-unavailable");
    if (control.tagName === "SELECT") control.disabled = isDisabled;
    else control.ariaDisabled = isDisabled;
  }
}

export function setAvailable(control, isAvailable) {
  control.toggleAttribute("data-unavailable", !isAvailable);
  updateTaskControls();
}

// Moves the focus to `previous`, or to a control of the panel if `previous` has been hidden.
function restoreFocus(previous) {
  if (previous === document.body || (document.activeElement !== document.body && document.activeElement.checkVisibility())) return;
  const candidates = [previous, ...document.querySelectorAll(".panel button:not(.danger), nav [aria-current=true]")];
  const visible = candidates.filter((control) => control.checkVisibility());
  (visible.find((control) => !control.closest("nav")) ?? visible[0])?.focus({ preventScroll: true });
}

// Returns an event handler that disables the task controls while `task` runs, and displays its error.
export function createTaskHandler(task) {
  return async (event) => {
    event?.preventDefault();
    const control = event?.submitter ?? event?.currentTarget;
    if (isTaskRunning || control?.ariaDisabled === "true") return;
    const focusedElement = document.activeElement;
    clearMessages();
    isTaskRunning = true;
    updateTaskControls();
    await Promise.all([task(event).catch(showError), control?.tagName === "BUTTON" && waitFor(DOUBLE_TAP_MS)]);
    isTaskRunning = false;
    updateTaskControls();
    restoreFocus(focusedElement);
  };
}

// The layout can change between the clicks of a slow double click, so the second is ignored on every control.
document.addEventListener("click", (event) => {
  if (event.detail < 2 || !event.target.closest(".task-control")) return;
  event.preventDefault();
  event.stopPropagation();
}, { capture: true });

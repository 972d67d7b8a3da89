const getElement = (id) => document.getElementById(id);
let controller;

function showUpdate({ state, prompt, note }) {
  if (state !== undefined) document.body.dataset.state = state;
  if (prompt !== undefined) getElement("prompt").textContent = prompt;
  if (note !== undefined) getElement("note").textContent = note;
}

function setBusy(isBusy) {
  getElement("actions").disabled = isBusy;
  getElement("cancel").hidden = !isBusy;
}

async function runAction(path) {
  controller = new AbortController();
  setBusy(true);
  showUpdate({ state: "waiting", prompt: "One moment", note: "" });
  try {
    const response = await fetch(path, { method: "POST", signal: controller.signal });
    if (!response.ok) throw new Error(await response.text());
    let incompleteLine = "";
    for await (const text of response.body.pipeThrough(new TextDecoderStream())) {
      const lines = (incompleteLine + text).split("\n");
      incompleteLine = lines.pop();
      for (const line of lines) showUpdate(JSON.parse(line));
    }
  } catch (error) {
    if (controller.signal.aborted) showUpdate({ state: "idle", prompt: "Cancelled", note: "" });
    else showUpdate({ state: "fault", prompt: "Out of order", note: error.message });
  } finally {
    setBusy(false);
  }
}

getElement("verify").onclick = () => runAction("/verify");
getElement("cancel").onclick = () => controller.abort();
getElement("enrolment").onsubmit = (event) => {
  event.preventDefault();
  runAction(`/enrol?${new URLSearchParams({ name: getElement("name").value.trim() })}`);
};

// The Review panel.
import { undoAction } from "./collection.js";
import {
  createElement, createTaskHandler, findElement, refreshAfter, sendRequest, setAvailable, showConfirmation, showErasure,
} from "./common.js";
import { createFigure, createVerdict } from "./verdict.js";

const select = findElement("#kept-select");
const form = findElement("#review-form");
const addedCaptures = [];

function formatCaptureOption({ name, time, verdict }, index, captures) {
  const date = new Date(time.replace(/(....)(..)(..T..)(..)(..Z)/, "$1-$2-$3:$4:$5"));
  const timeText = date.toLocaleString([], { month: "short", day: "numeric", hour: "numeric", minute: "numeric" });
  return new Option(`${index + 1}/${captures.length}: ${verdict}, ${timeText}`, name);
}

// The label and pseudonym have no default, so that none is applied by accident.
async function showSelectedCapture() {
  const name = select.value;
  form.reset();
  form.elements.material.disabled = true;
  findElement("#kept-views").replaceChildren();
  findElement("#kept-result").replaceChildren();
  setAvailable(findElement("button.primary", form), false);
  if (!name) return;
  const { views, result } = await sendRequest("GET", `/api/kept/${name}`);
  if (name !== select.value) return;
  findElement("#kept-views").replaceChildren(...Object.entries(views).map(createFigure));
  if (result) findElement("#kept-result").replaceChildren(createElement("h2", {}, "The current model’s verdict"), createVerdict(result));
  setAvailable(findElement("button.primary", form), true);
}

export async function refreshReview() {
  const [{ captures }, { people, plan }] = await Promise.all([
    sendRequest("GET", "/api/kept"), sendRequest("GET", "/api/collection"),
  ]);
  const { value: previousName, selectedIndex: previousIndex } = select;
  select.replaceChildren(...captures.map(formatCaptureOption));
  select.value = previousName;
  if (!select.value) select.selectedIndex = Math.min(Math.max(previousIndex, 0), captures.length - 1);
  form.elements.pseudonym.replaceChildren(
    new Option("Choose…", ""), new Option("New person", "new"), ...people.map(({ pseudonym }) => new Option(pseudonym)),
  );
  findElement("#materials").replaceChildren(...plan.materials.map((material) => new Option(material)));
  findElement("#review-empty").hidden = captures.length > 0;
  findElement("#review-controls").hidden = !captures.length;
  findElement("#review-actions").hidden = !addedCaptures.length;
  await showSelectedCapture();
}

async function addCapture() {
  const body = { material: "", ...Object.fromEntries(new FormData(form)) };
  const added = await sendRequest("POST", `/api/kept/${select.value}`, body);
  addedCaptures.push(added);
  await refreshReview();
  showConfirmation(`Added as ${body.label}, under ${added.pseudonym}.`);
}

async function eraseCapture() {
  if (!confirm("Erase this capture? This cannot be undone.")) return;
  const { exports } = await sendRequest("DELETE", `/api/kept/${select.value}`);
  showErasure("the capture", exports);
  await refreshReview();
}

select.onchange = createTaskHandler(showSelectedCapture);
form.onsubmit = createTaskHandler(addCapture);
form.elements.label.onchange = ({ target }) => { form.elements.material.disabled = target.value !== "spoof"; };
findElement("#erase-kept").onclick = createTaskHandler(eraseCapture);
findElement("#next-kept").onclick = createTaskHandler(() => {
  select.selectedIndex = (select.selectedIndex + 1) % select.length;
  return showSelectedCapture();
});
findElement("#undo-review").onclick = createTaskHandler(() => {
  const { pseudonym, action } = addedCaptures.pop();
  return refreshAfter(undoAction(pseudonym, action), refreshReview);
});

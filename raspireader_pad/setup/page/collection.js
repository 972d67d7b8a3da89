// The Collect panel.
import {
  createElement, createTaskHandler, findElement, formatSentence, sendRequest, showConfirmation, showErasure,
  refreshAfter, setAvailable, setMessage,
} from "./common.js";
import { runCapture } from "./status.js";

let people = [];
let renderedPlan = "";

function getSelectedPerson() {
  return people.find(({ pseudonym }) => pseudonym === findElement("#person-select").value);
}

function formatPersonOption({ pseudonym, next_step, summary }) {
  return new Option(next_step ? pseudonym : `${pseudonym} (${summary})`, pseudonym);
}

function formatNextStep({ next_step, captured_count, step_count }) {
  if (next_step) return `Next: ${next_step}`;
  if (!step_count) return "Added in Review";
  if (captured_count === step_count) return "Complete. Thank you!";
  return captured_count ? "Finished, with steps skipped" : "Nothing captured: every step was skipped";
}

export async function refreshProgress(newPseudonym) {
  const progress = await sendRequest("GET", "/api/collection");
  const selectedPseudonym = newPseudonym ?? findElement("#person-select").value;
  people = progress.people;
  findElement("#collection-directory").textContent = progress.directory;
  findElement("#collection-statistics").replaceChildren(
    ...progress.statistics.map((line) => createElement("li", {}, line)),
  );
  const select = findElement("#person-select");
  select.replaceChildren(
    new Option(people.length ? "Resume someone…" : "Nobody yet", ""),
    ...people.map(formatPersonOption),
  );
  select.value = people.some(({ pseudonym }) => pseudonym === selectedPseudonym) ? selectedPseudonym : "";
  const person = getSelectedPerson();
  findElement("#step-controls").hidden = !person;
  if (person) {
    const { next_step, last_action, captured_count, step_count, summary } = person;
    findElement("#next-step").textContent = formatNextStep(person);
    Object.assign(findElement("#step-controls progress"), { max: step_count || 1, value: captured_count });
    findElement("#step-count").textContent = summary;
    findElement("#capture-step").hidden = findElement("#skip-step").hidden = !next_step;
    setAvailable(findElement("#undo-capture"), last_action);
    setMessage(findElement("#last-action"), last_action && `Undo reverses ${last_action}.`);
  }
  renderPlan(progress.plan);
}

async function addPerson() {
  const { pseudonym } = await sendRequest("POST", "/api/people");
  await refreshProgress(pseudonym);
  showConfirmation(`Added ${pseudonym}. Give this pseudonym to the person.`);
}

// Stops at each change of finger or material, to prevent mislabelling.
async function captureImpressions() {
  const { pseudonym, next_step: description } = getSelectedPerson();
  while (getSelectedPerson()?.next_step === description) {
    const { rejection } = await runCapture(description, `/api/people/${pseudonym}/capture`, { description });
    if (rejection) return showConfirmation(`Not saved. ${formatSentence(rejection)}`, "");
    await refreshProgress();
  }
  showConfirmation(`Saved: ${description}.`);
}

async function skipStep() {
  const { pseudonym, next_step: description } = getSelectedPerson();
  await sendRequest("POST", `/api/people/${pseudonym}/skip`, { description });
  showConfirmation(`Skipped: ${description}.`);
}

export async function undoAction(pseudonym, description) {
  await sendRequest("POST", `/api/people/${pseudonym}/undo`, { description });
  showConfirmation(`Undid ${description}.`);
}

async function erasePerson() {
  const { pseudonym } = getSelectedPerson();
  if (!confirm(`Erase every capture of ${pseudonym}? This cannot be undone.`)) return;
  const { exports } = await sendRequest("DELETE", `/api/people/${pseudonym}`);
  showErasure(pseudonym, exports);
}

async function savePlan() {
  const { fingers, impressions, bound, materials, press } = findElement("#plan-form").elements;
  await sendRequest("POST", "/api/plan", {
    fingers: fingers.valueAsNumber,
    impressions: impressions.valueAsNumber,
    bound: bound.valueAsNumber / 100,
    materials: materials.value,
    press: press.checked,
  });
  showConfirmation("Saved the plan.");
}

// An unchanged plan is not rendered again, which would discard unsaved edits.
function renderPlan(plan) {
  if (renderedPlan === JSON.stringify(plan)) return;
  renderedPlan = JSON.stringify(plan);
  const { fingers, impressions, bound, materials, press } = findElement("#plan-form").elements;
  fingers.value = plan.fingers;
  impressions.value = plan.impressions;
  bound.value = Number((100 * plan.bound).toFixed(3));
  materials.value = plan.materials.join(", ");
  press.checked = plan.press;
}

const createRefreshingHandler = (task) => createTaskHandler(() => refreshAfter(task(), refreshProgress));

findElement("#add-person").onclick = createTaskHandler(addPerson);
findElement("#person-select").onchange = createTaskHandler(() => refreshProgress());
findElement("#skip-step").onclick = createRefreshingHandler(skipStep);
findElement("#undo-capture").onclick = createRefreshingHandler(() => {
  const { pseudonym, last_action } = getSelectedPerson();
  return undoAction(pseudonym, last_action);
});
findElement("#plan-form").onsubmit = createRefreshingHandler(savePlan);
findElement("#capture-step").onclick = createRefreshingHandler(captureImpressions);
findElement("#erase-person").onclick = createRefreshingHandler(erasePerson);

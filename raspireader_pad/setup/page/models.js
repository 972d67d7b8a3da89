// The Train and Install panels.
import {
  createElement, createTableRow, createTaskHandler, findElement, formatPercent, formatSentence, sendRequest,
  setAvailable, setMessage, showConfirmation, showError,
} from "./common.js";
import { refreshReader } from "./reader.js";
import { statusEvents } from "./status.js";

const COMPARISON_ROWS = {
  "Spoofs accepted, worst material": ({ apcer }) => formatRate(apcer),
  "Live fingers rejected": ({ bpcer }) => formatRate(bpcer),
  People: ({ person_count }) => person_count,
  "Live captures": ({ live_count }) => live_count,
  Spoofs: ({ spoof_count }) => spoof_count,
};
let models = {};
let training = { state: null };

function formatRate(rate) {
  if (!rate) return "unmeasured";
  const bounds = createElement("small", {}, `(${(100 * rate.low).toFixed(1)}–${formatPercent(rate.high)})`);
  return createElement("span", {}, formatPercent(rate.value), bounds);
}

function describeTraining({ state, stage, fraction, elapsed_s, error }) {
  const elapsed = `${Math.floor(elapsed_s / 60)} min ${elapsed_s % 60} s so far`;
  const fitness = models.candidate?.fitness;
  if (state === "running") return [`${stage}${fraction === null ? "" : `: ${Math.floor(100 * fraction)}%`} (${elapsed})`, "neutral"];
  if (state === "failed") return [formatSentence(`Training failed: ${error}`), "error"];
  return state === "finished" && fitness ? [`Training finished. ${fitness.summary}`, fitness.is_fit ? "success" : ""] : [null, ""];
}

function renderTraining() {
  const { state, fraction, log = [] } = training;
  const [text, severityClass] = describeTraining(training);
  const progress = findElement("#training-progress progress");
  setMessage(findElement("#training-state"), text);
  findElement("#training-state").className = `banner ${severityClass}`;
  findElement("#training-progress").hidden = findElement("#cancel-training").hidden = state !== "running";
  setAvailable(findElement("#start-training"), state !== "running");
  findElement("#start-training").classList.toggle("primary", state !== "finished");
  if (typeof fraction === "number") progress.value = fraction;
  else progress.removeAttribute("value");
  findElement("#show-result").hidden = state !== "finished";
  findElement("#training-log").hidden = !log.length;
  setMessage(findElement("#training-log pre"), log.join("\n"));
}

export async function refreshModels() {
  models = await sendRequest("GET", "/api/models");
  const { commands, recipe, current, candidate, regressions, rollback_digest } = models;
  findElement("#workstation-instructions").hidden = !commands;
  findElement("#workstation-instructions pre").textContent = commands?.join("\n\n");
  findElement("#training-controls").hidden = Boolean(commands);
  findElement("#pretrained-option").hidden = Boolean(recipe);
  renderTraining();

  const hasNewModel = Boolean(candidate) && candidate.digest !== current?.digest;
  const columns = Object.entries({ Current: current, New: hasNewModel && candidate }).filter(([, model]) => model);
  const [title, newest] = columns.at(-1) ?? [];
  Object.assign(findElement("#fitness"), {
    textContent: newest ? `${title} model ${newest.digest}. ${newest.fitness.summary}` : "There is no model yet. Train one first.",
    className: `banner ${newest?.fitness.is_fit ? "success" : ""}`,
  });
  findElement("#model-comparison").hidden = findElement("#comparison-note").hidden = !newest;
  const headings = ["", ...columns.map(([name]) => name)].map((name) => createElement("th", {}, name));
  findElement("#model-comparison thead").replaceChildren(createElement("tr", {}, ...headings));
  findElement("#model-comparison tbody").replaceChildren(...Object.entries(COMPARISON_ROWS).map(
    ([name, formatCell]) => createTableRow(name, ...columns.map(([, model]) => formatCell(model))),
  ));
  setMessage(findElement("#regressions"), regressions.length ? `The new model ${regressions.join(" and ")} than the current one.` : null);
  findElement("#model-notes").hidden = !newest?.notes.length;
  findElement("#model-notes ul").replaceChildren(...(newest?.notes ?? []).map((note) => createElement("li", {}, note)));
  findElement("#install-model").hidden = !hasNewModel;
  setMessage(findElement("#roll-back-model"), rollback_digest && `Roll back to ${rollback_digest}`);
}

export async function refreshComparison() {
  const element = findElement("#new-capture-errors");
  setMessage(element, null);
  await refreshModels();
  const comparedModels = models;
  const text = await sendRequest("GET", "/api/comparison");
  if (models.current?.digest === comparedModels.current?.digest) setMessage(element, text);
}

async function startTraining() {
  await sendRequest("POST", "/api/training", { is_pretrained: findElement("#pretrained-option input").checked });
  training = { state: "running", stage: "Preparing", fraction: null, elapsed_s: 0 };
  await refreshModels();
}

async function cancelTraining() {
  if (!confirm("Cancel training? Its progress will be lost.")) return;
  await sendRequest("DELETE", "/api/training");
  showConfirmation("Cancelled training, and deleted its files.");
}

async function changeModel(path, displayedDigest, verb) {
  const { digest, serving } = await sendRequest("POST", path, { digest: displayedDigest });
  setMessage(findElement("#new-capture-errors"), null);
  await Promise.all([refreshReader(), refreshModels()]);
  if (serving !== digest) {
    const cause = serving ? `the daemon is configured to use ${serving}` : "no daemon is running";
    return showConfirmation(`${verb} ${digest}, but ${cause}.`, "");
  }
  await sendRequest("POST", "/api/release");
  showConfirmation(`${verb} ${digest}, and the daemon is serving it.`);
}

statusEvents.addEventListener("status", ({ detail }) => {
  const hasChanged = training.state !== detail.training.state;
  training = detail.training;
  renderTraining();
  if (hasChanged) (findElement("#install-panel").hidden ? refreshModels() : refreshComparison()).catch(showError);
});
findElement("#start-training").onclick = createTaskHandler(startTraining);
findElement("#cancel-training").onclick = createTaskHandler(cancelTraining);
findElement("#install-model").onclick = createTaskHandler(() => changeModel("/api/install", models.candidate.digest, "Installed"));
findElement("#roll-back-model").onclick = createTaskHandler(() => changeModel("/api/rollback", models.rollback_digest, "Rolled back to"));

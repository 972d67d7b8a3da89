// An explained verdict, for the Test and Review panels.
import { VIEW_NAMES, cloneTemplate, createElement, createTableRow, findElement, formatPercent, formatSentence } from "./common.js";

const OVERLAY_CAPTIONS = {
  region: "Contact in green, region of interest in blue",
  "score-map": "Red marks what looks like a spoof",
};

export function createFigure([name, src]) {
  const caption = OVERLAY_CAPTIONS[name] ?? VIEW_NAMES[name] ?? name;
  const image = createElement("img", { src, alt: caption });
  return createElement("figure", {}, image, createElement("figcaption", {}, caption));
}

function formatExplanation({ verdict, score, threshold, detail, reason, members }) {
  if (score === null) return formatSentence(detail || reason);
  const comparison = `${verdict === "live" ? "under" : "not under"} the threshold of ${threshold.toFixed(3)}`;
  const causes = members.filter(({ is_cause }) => is_cause).map(({ name }) => name).join(", ");
  const cause = detail || (causes && `mostly from ${causes}`);
  return `Score ${score.toFixed(3)}, ${comparison}${cause && `: ${cause}`}.`;
}

function createMemberRow({ name, score, weight_fraction, is_live_only, is_cause }, threshold) {
  const role = is_live_only ? "can veto" : weight_fraction ? "" : "not used";
  // A meter element is green below `low`, red above `high`, and amber between them.
  const [low, high] = is_cause ? [0.001, 0.001] : [threshold, 1];
  return createTableRow(
    createElement("span", {}, name, createElement("small", {}, role)),
    formatPercent(weight_fraction),
    score.toFixed(3),
    createElement("meter", { value: score, low, high, optimum: 0, ariaLabel: name }),
  );
}

export function createVerdict(result) {
  const element = cloneTemplate("verdict-template");
  const banner = findElement(".verdict", element);
  banner.classList.add(result.verdict);
  banner.append(createElement("b", {}, result.verdict), formatExplanation(result), result.simulated ? " Simulated." : "");
  findElement(".score-details", element).hidden = result.score === null;
  findElement("tbody", element).append(...result.members.map((member) => createMemberRow(member, result.threshold)));
  for (const entry of Object.entries(result.images)) {
    findElement(entry[0] in OVERLAY_CAPTIONS ? ".overlay-images" : ".crop-images", element).append(createFigure(entry));
  }
  return element;
}

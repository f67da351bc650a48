// The doctor's findings, on request.

import { card, element, keyedList, row, text } from "../dom.js";
import { createSection } from "./section.js";
import { get, post } from "./server.js";

const STATE_CLASSES = { works: "kiln-good", failed: "kiln-failed" };

function findingCard({ backend, state, detail, fixes }) {
  return card(
    row(text("kiln-name", backend), text(STATE_CLASSES[state] ?? "kiln-muted", state)),
    element("p", { className: "kiln-muted" }, detail),
    ...fixes.map((fix) => element("pre", {}, fix)),
  );
}

function summary({ running, backends, versions, verdict }, mode) {
  if (mode !== "on") return `The setting mode is ${mode}, so no compiler may start.`;
  if (running) return "Building a test graph with each backend…";
  if (!backends.length) return "Builds a test graph with each backend, and says what is missing.";
  const installed = Object.entries(versions).map(([name, version]) => `${name} ${version}`);
  return `${verdict} ${installed.join(", ")}`;
}

export function createDoctor() {
  const section = createSection("Doctor");
  const checkButton = section.action("Check", check);
  section.heading.append(checkButton);
  const show = keyedList(section.list, JSON.stringify, findingCard);
  let checkup = null;

  async function check() {
    await post("doctor");
    checkButton.disabled = true;
    checkup = null;
  }

  async function refresh({ settings }) {
    if (!checkup || checkup.running) checkup = await get("doctor");
    checkButton.disabled = checkup.running || settings.mode.value !== "on";
    show(checkup.backends);
    section.summarise(summary(checkup, settings.mode.value));
  }

  return { root: section.root, refresh };
}

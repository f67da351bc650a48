// The frame that the panel's parts share: a heading, a line of summary, a list, and the outcome of the last action.

import { button, element, row, setText } from "../dom.js";

export function createSection(title) {
  const heading = row(element("h3", {}, title));
  const summary = element("p", { className: "kiln-muted" });
  const outcome = element("p", { className: "kiln-outcome", role: "status" });
  const list = element("ul");

  /** `work` may return a sentence for the user. */
  function action(label, work) {
    let isWorking = false;
    return button(label, async () => {
      if (isWorking) return;
      isWorking = true;
      try {
        setText(outcome, (await work()) ?? "");
        outcome.classList.remove("kiln-failed");
      } catch (error) {
        setText(outcome, error.message);
        outcome.classList.add("kiln-failed");
      } finally {
        isWorking = false;
      }
    });
  }

  return {
    root: element("section", { ariaLabel: title }, heading, summary, outcome, list),
    heading,
    list,
    action,
    summarise: (sentence) => setText(summary, sentence),
  };
}

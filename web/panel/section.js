// The frame that the panel's parts share: a heading, a line of summary, a list, and the outcome of the last action.

import { button, element, row, setText } from "../dom.js";

const OUTCOME_SHOWN_MS = 15_000;

export function createSection(title) {
  const heading = row(element("h3", {}, title));
  const summary = element("p", { className: "kiln-muted" });
  const outcome = element("p", { role: "status" });
  const list = element("ul");
  let outcomeTimer;

  function tell(sentence, isRefusal) {
    setText(outcome, sentence);
    outcome.classList.toggle("kiln-failed", isRefusal);
    clearTimeout(outcomeTimer);
    outcomeTimer = setTimeout(() => setText(outcome, ""), OUTCOME_SHOWN_MS);
  }

  /** `work` may return a sentence for the user. */
  function attempt(work) {
    let isWorking = false;
    return async () => {
      if (isWorking) return;
      isWorking = true;
      try {
        tell((await work()) ?? "", false);
      } catch (error) {
        tell(error.message, true);
      } finally {
        isWorking = false;
      }
    };
  }

  return {
    root: element("section", { ariaLabel: title }, heading, summary, outcome, list),
    heading,
    list,
    attempt,
    action: (label, work) => button(label, attempt(work)),
    summarise: (sentence) => setText(summary, sentence),
  };
}

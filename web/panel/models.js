// The switch for all workflows, what is still to be installed, one card for each model, and the last run's report.

import { card, element, keyedList, row, setText, text } from "../dom.js";
import { counted, roughly } from "./format.js";
import { createSection } from "./section.js";
import { get, post } from "./server.js";

const IDLE_SHOWN = 4;

function missingCard({ what, fix }) {
  return card(text("kiln-failed", `Kiln's fastest backend needs ${what}. To install:`), element("pre", {}, fix));
}

function balanceText({ saved_s, spent_s }) {
  if (!saved_s && !spent_s) return "";
  const gain = saved_s < 0 ? `lost ${roughly(-saved_s)}` : `saved ${roughly(saved_s)}`;
  return `On this machine Kiln has ${gain}, and spent ${roughly(spent_s)} on builds and checks.`;
}

export function createModels() {
  const section = createSection("Models");
  const toggle = element("input", { type: "checkbox", role: "switch" });
  let switches = 0;
  toggle.onchange = section.attempt(async () => {
    switches++;
    await post(`apply/${toggle.checked ? "everywhere" : "nodes"}`).finally(() => switches++);
  });
  section.heading.after(element("label", { className: "kiln-switch" }, toggle, "Use Kiln in every workflow"));
  const missingList = element("ul");
  section.list.before(missingList);
  const showMissing = keyedList(missingList, JSON.stringify, missingCard);
  const report = element("pre");
  const reportBox = element("details", {}, element("summary", {}, "Last run's report"), report);
  const balanceLine = element("p", { className: "kiln-balance" });
  missingList.before(balanceLine);
  const diagnostics = element("pre", { hidden: true });
  section.root.append(reportBox, row(section.action("Copy diagnostics", copyDiagnostics)), diagnostics);

  /** Browsers offer the clipboard only to pages from this machine or over HTTPS. */
  async function copyDiagnostics() {
    const { text: content } = await get("diagnostics");
    setText(diagnostics, content);
    diagnostics.hidden = await navigator.clipboard?.writeText(content).then(() => true, () => false);
    return diagnostics.hidden ? "Copied. It names none of your folders." : "This page may not copy. Select the text below.";
  }

  function modelCard({ id, title, open_jobs }) {
    async function cancelAll() {
      const { cancelled } = await post(`models/cancel?id=${encodeURIComponent(id)}`);
      return `Cancelled ${counted(cancelled, "job")}.`;
    }
    const heading = row(text("kiln-name", title), open_jobs > 0 && section.action("Cancel all", cancelAll));
    return card(heading, element("p", { className: "kiln-lines" }));
  }

  const show = keyedList(
    section.list,
    (model) => JSON.stringify([model.id, model.title, model.open_jobs > 0]),
    modelCard,
    (shown, model) => setText(shown.querySelector(".kiln-lines"), model.text || "Running"),
  );

  async function refresh({ settings }) {
    const seen = switches;
    const { models, report: lastReport, missing, balance, apply, is_locked } = await get("models");
    // An answer from before the switch moved must not move it back. The count is odd while a choice is on its way.
    if (seen === switches && seen % 2 === 0) toggle.checked = apply === "everywhere";
    toggle.disabled = is_locked;
    section.summarise(is_locked ? `The setting apply is fixed by ${settings.apply.origin}.` : "");
    setText(balanceLine, balanceText(balance));
    showMissing(missing);
    show(models.filter((model, index) => model.open_jobs || index < IDLE_SHOWN));
    setText(report, lastReport);
    reportBox.hidden = !lastReport;
  }

  return { root: section.root, refresh };
}

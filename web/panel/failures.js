// Failed jobs, each with its cause, advice and reproducer.

import { card, element, keyedList, prose, row, text } from "../dom.js";
import { counted } from "./format.js";
import { createSection } from "./section.js";
import { post, request } from "./server.js";

const SHOWN = 20;
const DOWNLOAD_START_MS = 60_000;
const KINDS = {
  timeout: "Out of time",
  stalled: "Stalled",
  memory: "Out of memory",
  crash: "Crashed",
  compiler: "Compiler error",
  mismatch: "Wrong result",
  unavailable: "Not available",
  disk: "Disk error",
};

/** Not a plain link, which would save the server's refusal as a file. */
async function downloadReproducer(job) {
  const response = await request("GET", `jobs/${job.id}/reproducer`);
  const [, download] = response.headers.get("Content-Disposition").match(/filename="(.+)"/);
  const href = URL.createObjectURL(await response.blob());
  element("a", { href, download }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_START_MS);
}

async function retry() {
  const { forgotten } = await post("retry");
  return `Forgot ${counted(forgotten, "failure")}. The next sampler run tries again.`;
}

/** A region's recipes often fail in the same words. The latest stands for them all. */
function latestDistinct(failed) {
  const distinct = new Map();
  for (const job of [...failed].reverse()) {
    const words = JSON.stringify([job.region, job.backend, job.failure.kind, job.failure.cause]);
    if (!distinct.has(words)) distinct.set(words, job);
  }
  return [...distinct.values()];
}

export function createFailures() {
  const section = createSection("Failures");
  // Always offered: the server also remembers failures from before its start, which are no jobs.
  section.heading.append(section.action("Retry", retry));

  function failureCard(job) {
    const { kind, cause, advice, reproducer } = job.failure;
    return card(
      row(text("kiln-name", job.region), text("kiln-muted", job.backend)),
      text("kiln-failed", `${KINDS[kind] ?? kind} · stage ${job.stage}`),
      element("pre", {}, cause),
      prose(advice),
      reproducer && row(section.action("Download reproducer", () => downloadReproducer(job))),
    );
  }

  const show = keyedList(section.list, (job) => job.id, failureCard);

  function refresh({ jobs }) {
    const failed = jobs.filter((job) => job.failure);
    show(latestDistinct(failed).slice(0, SHOWN));
    section.summarise(
      failed.length
        ? `${counted(failed.length, "attempt")} failed. A block that no attempt builds runs uncompiled.`
        : "No job in the list has failed.",
    );
  }

  return { root: section.root, refresh };
}

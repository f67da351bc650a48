// The jobs that are open, and the last few that ended without a failure of their own.

import { card, keyedList, row, setText, text } from "../dom.js";
import { bytes, counted, duration } from "./format.js";
import { createSection } from "./section.js";
import { post } from "./server.js";

const ENDED_SHOWN = 4;

function progress(job) {
  switch (job.state) {
    case "running": {
      const stage = job.pass ? `${job.stage}: ${job.pass}` : job.stage;
      return `${stage} · ${duration(job.elapsed_s)} · ${bytes(job.memory_bytes)}`;
    }
    case "queued":
      return job.waiting ? `queued: ${job.waiting}` : "queued";
    case "done":
      return `done in ${duration(job.elapsed_s)}`;
    case "dropped":
      return `not tried: ${job.reason}`;
    default:
      return job.state;
  }
}

export function createJobs() {
  const section = createSection("Jobs");

  function jobCard(job) {
    const isOpen = job.state === "running" || job.state === "queued";
    const cancel = async () => void (await post(`jobs/${job.id}/cancel`));
    const method = job.recipe ? `${job.backend} (${job.recipe})` : job.backend;
    const created = card(
      row(text("kiln-name", job.region), text("kiln-muted", method)),
      row(text("kiln-progress", ""), isOpen && section.action("Cancel", cancel)),
    );
    created.dataset.state = job.state;
    return created;
  }

  const show = keyedList(
    section.list,
    (job) => `${job.id} ${job.state}`,
    jobCard,
    (shown, job) => setText(shown.querySelector(".kiln-progress"), progress(job)),
  );

  function refresh({ jobs, calls, compiles, cache_hits }) {
    const inState = (...states) => jobs.filter((job) => states.includes(job.state));
    show([...inState("running"), ...inState("queued"), ...inState("done", "cancelled", "dropped").slice(-ENDED_SHOWN).reverse()]);
    const total = calls.compiled + calls.eager;
    section.summarise(
      total || jobs.length
        ? `${compiles} built, ${cache_hits} from the cache. ${calls.compiled} of ${counted(total, "call")} ran compiled.`
        : "Nothing yet. Turn on the switch above, or put Kiln Compile Model on the MODEL wire, and run the workflow.",
    );
  }

  return { root: section.root, refresh };
}

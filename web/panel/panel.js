// The sidebar panel. It asks the server only while it can be seen.

import { element, setText } from "../dom.js";
import { createCache } from "./cache.js";
import { createDoctor } from "./doctor.js";
import { createFailures } from "./failures.js";
import { createJobs } from "./jobs.js";
import { createModels } from "./models.js";
import { get } from "./server.js";

const REFRESH_MS = 1000;

function notices({ settings, problems }) {
  const { value, origin } = settings.mode;
  return value === "on" ? problems : [`The setting mode is ${value} (${origin}).`, ...problems];
}

export function createPanel() {
  const sections = [createModels(), createJobs(), createFailures(), createCache(), createDoctor()];
  const notice = element("p", { className: "kiln-notice", role: "alert" });
  const body = element("div", { className: "kiln-body" }, notice, ...sections.map((section) => section.root));
  const root = element("div", { className: "kiln-panel" }, element("h2", {}, "Kiln"), body);
  let isPolling = false;

  async function refresh() {
    try {
      const status = await get("status");
      await Promise.all(sections.map((section) => section.refresh(status)));
      setText(notice, notices(status).join("\n"));
    } catch (error) {
      setText(notice, `Kiln does not answer, so this may be out of date. ${error.message}`);
    }
  }

  async function poll() {
    isPolling = true;
    // Some front ends drop the sidebar's container without a word.
    do {
      if (!document.hidden) await refresh();
      await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
    } while (root.isConnected);
    isPolling = false;
  }

  return {
    /** ComfyUI calls this again whenever it redraws the sidebar. */
    open(container) {
      if (root.parentNode !== container) container.replaceChildren(root);
      if (!isPolling) poll();
    },
    close: () => root.remove(),
  };
}

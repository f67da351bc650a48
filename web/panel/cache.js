// The cache's size and contents, and the way to clear it.

import { app } from "../../../scripts/app.js";
import { element, keyedList, row, text } from "../dom.js";
import { bytes, counted } from "./format.js";
import { createSection } from "./section.js";
import { get, post } from "./server.js";

// Listing a large cache reads many files. Between builds, only other processes change it.
const STALE_AFTER_MS = 30_000;

const entries = (count) => counted(count, "entry", "entries");

function regionRow({ region, backend, entries: count, size_bytes }) {
  const facts = `${backend} · ${count} · ${bytes(size_bytes)}`;
  return element("li", {}, row(text("", region), text("kiln-muted", facts)));
}

export function createCache() {
  const section = createSection("Cache");
  const clearButton = section.action("Clear", clear);
  section.heading.append(clearButton);
  const show = keyedList(section.list, JSON.stringify, regionRow);
  let listed = { at: -Infinity, compiles: 0 };

  async function list() {
    const cache = await get("cache");
    show(cache.regions);
    section.summarise(`${entries(cache.entries)}, ${bytes(cache.size_bytes)} of ${bytes(cache.limit_bytes)}.`);
  }

  async function clear() {
    const isConfirmed = await app.extensionManager.dialog.confirm({
      title: "Clear Kiln's cache",
      message: "Every block will be compiled again when it is next used, by all servers that share this cache.",
      type: "delete",
    });
    if (!isConfirmed) return "";
    const { removed } = await post("cache/clear");
    await list();
    return `Removed ${entries(removed)}.`;
  }

  async function refresh({ compiles, settings }) {
    clearButton.disabled = settings.mode.value === "cache-only";
    if (compiles === listed.compiles && performance.now() - listed.at < STALE_AFTER_MS) return;
    await list();
    listed = { at: performance.now(), compiles };
  }

  return { root: section.root, refresh };
}

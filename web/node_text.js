// Shows each node's status or report as plain text. The server names a node by its workflow's id and its own.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element, setText } from "./dom.js";
import { get } from "./panel/server.js";

const STATE = { className: "kiln-state", width: 340, height: 76, tallest: 340, placeholder: "Not run yet." };
const REPORT = { className: "kiln-report", width: 480, height: 220, placeholder: "The report appears here." };
const TABLE = { className: "kiln-table", width: 560, height: 150, placeholder: "The table appears here." };
const LOOKS = {
  KilnCompileModel: STATE,
  KilnCompileVAE: STATE,
  KilnCompileControlNet: STATE,
  KilnCompileWanVideo: STATE,
  KilnReport: REPORT,
  KilnBenchmark: TABLE,
};
const IDLE_MODES = { 2: "Muted.", 4: "Bypassed." };
const WIDGET_MARGINS = 20;

/** By address, the latest last. */
const texts = new Map();
const showers = new WeakMap();

function remember(address, text) {
  texts.delete(address);
  texts.set(address, text);
}

/** Each node of the open workflow with its address. One in a subgraph comes once for each use of that. */
function* addressed(graph = app.rootGraph ?? app.graph, prefix = `${graph.id}/`) {
  for (const node of graph.nodes) {
    yield [node, `${prefix}${node.id}`];
    if (node.subgraph) yield* addressed(node.subgraph, `${prefix}${node.id}:`);
  }
}

export function refreshNodeTexts() {
  const found = new Map();
  for (const [node, address] of addressed()) {
    if (showers.has(node)) found.set(node, [...(found.get(node) ?? []), address]);
  }
  for (const [node, addresses] of found) {
    const latest = [...texts.keys()].findLast((address) => addresses.includes(address));
    const isOff = node.widgets.some((widget) => widget.name === "mode" && widget.value === "off");
    showers.get(node)(IDLE_MODES[node.mode] ?? (isOff ? "Off." : (texts.get(latest) ?? "")));
  }
}

export function followNodeTexts() {
  async function fetchAll() {
    for (const [address, text] of await get("texts").catch(() => [])) remember(address, text);
    refreshNodeTexts();
  }

  api.addEventListener("kiln.text", ({ detail }) => {
    remember(detail.address, detail.text);
    refreshNodeTexts();
  });
  api.addEventListener("graphChanged", refreshNodeTexts);
  // Newer front ends keep each tab's graph alive, and configure nothing when the user comes back to it.
  app.canvas.canvas.addEventListener("litegraph:set-graph", refreshNodeTexts);
  api.addEventListener("reconnected", () => {
    texts.clear();
    fetchAll();
  });
  fetchAll();
}

export function addNodeText(node) {
  const look = LOOKS[node.comfyClass];
  if (!look) return;

  const box = element("div", { className: `kiln-node-text ${look.className}` });
  box.dataset.placeholder = look.placeholder;
  let height;
  const setHeight = (pixels) => {
    height = pixels;
    box.style.minHeight = `${pixels - WIDGET_MARGINS}px`;
  };
  setHeight(look.height);
  const widget = node.addDOMWidget("kiln_text", "kilnText", box, { getMinHeight: () => height, serialize: false });
  // The option keeps the text out of prompts, and this keeps it out of saved workflows.
  widget.serialize = false;
  node.setSize([look.width, node.computeSize()[1]]);

  /**
   * A failure's advice must be read to its end, but mere progress is no reason to cover a neighbour.
   * The node never shrinks, since the user may have sized it.
   */
  function growToFit() {
    if (!look.tallest || !box.textContent.includes(" failed with ")) return;
    if (box.scrollHeight <= box.clientHeight || height >= look.tallest) return;
    setHeight(Math.min(look.tallest, box.scrollHeight + WIDGET_MARGINS + 2));
    node.setSize([node.size[0], Math.max(node.size[1], node.computeSize()[1])]);
    node.setDirtyCanvas(true, true);
  }

  new ResizeObserver(growToFit).observe(box);
  showers.set(node, (content) => {
    setText(box, content);
    box.classList.toggle("kiln-has-headline", content.includes("\n"));
    growToFit();
  });

  // A node that ComfyUI takes from its cache does not run, and only its last output is sent.
  const onExecuted = node.onExecuted;
  node.onExecuted = function (output) {
    onExecuted?.call(this, output);
    const address = [...addressed()].find(([other]) => other === node)?.[1];
    if (!output?.text || texts.has(address)) return;
    remember(address, output.text.join("\n"));
    refreshNodeTexts();
  };
}

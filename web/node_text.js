// Shows each node's status or report as plain text. The server names a node by its workflow, tab and id.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element, setText } from "./dom.js";
import { get } from "./panel/server.js";

const STATE = { className: "kiln-state", width: 340, height: 76, tallest: 340, placeholder: "Not run yet." };
const REPORT = { className: "kiln-report", width: 480, height: 220, placeholder: "The report appears here." };
const TABLE = { className: "kiln-table", width: 560, height: 150, placeholder: "The table appears here." };
const LOOKS = {
  KilnCompile: STATE,
  KilnCompileModel: STATE,
  KilnCompileVAE: STATE,
  KilnCompileControlNet: STATE,
  KilnCompileWanVideo: STATE,
  KilnReport: REPORT,
  KilnBenchmark: TABLE,
};
const IDLE_MODES = { 2: "Muted.", 4: "Bypassed." };
const WIDGET_MARGINS = 20;
const TAB_POLL_MS = 100;

/** By address, the latest last. */
const texts = new Map();
const showers = new WeakMap();
const tabNames = new WeakMap();

function remember(address, text) {
  texts.delete(address);
  texts.set(address, text);
}

/** Two tabs can hold workflows with one id. A tab keeps the name under which it was first seen, even once it is saved. */
function activeTab() {
  const workflow = app.extensionManager?.workflow?.activeWorkflow;
  if (workflow && !tabNames.has(workflow)) tabNames.set(workflow, workflow.path);
  return tabNames.get(workflow) ?? "";
}

/** Each node of the open workflow with its address. One in a subgraph comes once for each use of that. */
function* addressed(graph = app.rootGraph ?? app.graph, prefix = `${graph.id}@${activeTab()}/`) {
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

/** A tab becomes the active one only some time after its graph is loaded, and no event says when. */
function refreshOnceTabIsActive() {
  let seen = activeTab();
  setInterval(() => {
    if (seen !== (seen = activeTab())) refreshNodeTexts();
  }, TAB_POLL_MS);
}

export function followNodeTexts() {
  async function fetchAll() {
    for (const [address, text] of await get("texts").catch(() => [])) remember(address, text);
    refreshNodeTexts();
  }

  const queuePrompt = api.queuePrompt;
  api.queuePrompt = function (number, data, ...rest) {
    const named = data?.workflow ? { ...data, workflow: { ...data.workflow, kiln_tab: activeTab() } } : data;
    return queuePrompt.call(this, number, named, ...rest);
  };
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
  refreshOnceTabIsActive();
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
  const options = { getMinHeight: () => height, serialize: false, hideInPanel: true };
  const widget = node.addDOMWidget("kiln_text", "kilnText", box, options);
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

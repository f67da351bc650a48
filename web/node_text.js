// Shows a node's progress and report as plain text.

import { element, setText } from "./dom.js";

// ComfyUI writes progress text into the widget of this name. Its own is HTML, breaks lines inside words, loses the
// columns of a table, and in some versions is saved with the workflow.
const PROGRESS_WIDGET = "$$node-text-preview";

const STATE = { className: "kiln-state", width: 300, height: 108, placeholder: "Not run yet." };
const REPORT = { className: "kiln-report", width: 480, height: 220, placeholder: "The report appears here." };
const TABLE = { className: "kiln-table", width: 560, height: 150, placeholder: "The table appears here." };
const LOOKS = {
  KilnCompileModel: STATE,
  KilnCompileVAE: STATE,
  KilnCompileControlNet: STATE,
  KilnReport: REPORT,
  KilnBenchmark: TABLE,
};

/** The server escapes progress text for the sake of ComfyUI's own widget. */
function unescaped(escaped) {
  return escaped.replaceAll("&lt;", "<").replaceAll("&gt;", ">").replaceAll("&amp;", "&");
}

export function addNodeText(node) {
  const look = LOOKS[node.comfyClass];
  if (!look) return;

  const box = element("div", { className: `kiln-node-text ${look.className}` });
  box.dataset.placeholder = look.placeholder;
  const show = (content) => {
    setText(box, content);
    box.classList.toggle("kiln-has-headline", content.includes("\n"));
  };
  const widget = node.addDOMWidget(PROGRESS_WIDGET, "kilnText", box, {
    getValue: () => box.textContent,
    setValue: (value) => show(unescaped(String(value ?? ""))),
    getMinHeight: () => look.height,
    serialize: false,
  });
  // The option keeps the text out of prompts, and this keeps it out of saved workflows.
  widget.serialize = false;
  node.setSize([look.width, node.computeSize()[1]]);

  // A node that ComfyUI takes from its cache sends no progress, only its last output.
  const onExecuted = node.onExecuted;
  node.onExecuted = function (output) {
    onExecuted?.call(this, output);
    if (output?.text) show(output.text.join("\n"));
  };
}

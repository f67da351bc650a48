// Registers the sidebar panel and the text on Kiln's nodes.

import { app } from "../../scripts/app.js";
import { element } from "./dom.js";
import { addNodeText, followNodeTexts, refreshNodeTexts } from "./node_text.js";
import { createPanel } from "./panel/panel.js";

app.registerExtension({
  name: "Kiln",

  init() {
    document.head.append(element("link", { rel: "stylesheet", href: new URL("kiln.css", import.meta.url) }));
  },

  setup() {
    followNodeTexts();
    const panel = createPanel();
    app.extensionManager.registerSidebarTab({
      id: "kiln",
      type: "custom",
      icon: "pi pi-bolt",
      title: "Kiln",
      tooltip: "Kiln",
      render: panel.open,
      destroy: panel.close,
    });
  },

  /** The search ranks equal matches by use and then by the title's length, which would put the main node fifth. */
  beforeRegisterVueAppNodeDefs(definitions) {
    for (const definition of definitions) {
      if (definition.category === "Kiln" && definition.name !== "KilnCompileModel") {
        definition.postProcessSearchScores = ([match, ...rest]) => [match, 1, ...rest];
      }
    }
  },

  nodeCreated: addNodeText,
  afterConfigureGraph: refreshNodeTexts,
});

"""ComfyUI's page, used as a person would use it wherever that does not mean aiming at the canvas."""

import json
import os
import re
import uuid

from playwright.sync_api import expect

from support.twins import wait_for
from workflows.examples import FOLDER, write_seeded_files

# Only ever reached by a failing test, or on a very busy machine.
TIMEOUT_MS = int(os.environ.get("KILN_TEST_TIMEOUT_MS", 180_000))
expect.set_options(timeout=TIMEOUT_MS)

_SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Workflow.ShowMissingModelsWarning": False,
    "Comfy.Minimap.Visible": False,
    "Comfy.Graph.CanvasInfo": False,
    "Comfy.Validation.Workflows": True,
}

_REWIRE = """graph => {
  for (const node of [...app.graph.nodes]) {
    if (!graph[node.id] && !node.isVirtualNode) app.graph.remove(node);
  }
  for (const [id, { class_type }] of Object.entries(graph)) {
    const old = app.graph.getNodeById(id);
    if (old?.type === class_type) continue;
    const node = LiteGraph.createNode(class_type);
    if (old) app.graph.remove(old);
    node.id = Number(id);
    node.pos = [...(old?.pos ?? [40, 170])];
    app.graph.add(node);
    node.title = old?.title ?? node.title;
    node.collapse();
  }
  for (const [id, { inputs }] of Object.entries(graph)) {
    const node = app.graph.getNodeById(id);
    for (const [name, value] of Object.entries(inputs)) {
      if (Array.isArray(value)) app.graph.getNodeById(value[0]).connect(value[1], node, node.findInputSlot(name));
      else node.widgets.find(widget => widget.name === name).value = value;
    }
  }
}"""

_OPEN_KILN_NODES = """() => {
  app.graph.nodes.filter(node => node.type.startsWith("Kiln")).forEach((node, place) => {
    node.collapse();
    node.pos = [450 + 360 * place, 250];
  });
  app.canvas.ds.offset = [0, 0];
  app.canvas.ds.scale = 1;
  app.canvas.setDirty(true, true);
  app.extensionManager.workflow.activeWorkflow.changeTracker.checkState();
}"""


def _is_queued_prompt(response):
    return response.request.method == "POST" and response.url.endswith("/prompt")


class Editor:
    def __init__(self, chromium, server):
        self._server, self._errors = server, []
        server.post("/settings", _SETTINGS)
        self.page = page = chromium.new_page(viewport={"width": 1600, "height": 900}, reduced_motion="reduce")
        page.set_default_timeout(TIMEOUT_MS)
        # The front end asks the internet for news, and for the sizes of missing models.
        page.route(re.compile(rf"^(?!{re.escape(server.url)}/)http"), lambda route: route.abort())
        page.add_init_script("localStorage.setItem('vueNodesBannerDismissed', 'true')")
        page.on("pageerror", lambda error: self._errors.append(error.stack or error.message))
        self.reload()

    def reload(self):
        self.page.goto(self._server.url)
        self.page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow")

    def command(self, name):
        self.page.evaluate("name => app.extensionManager.command.execute(name)", name)

    def set(self, setting, value):
        self.page.evaluate("([id, value]) => app.extensionManager.setting.set(id, value)", [setting, value])

    def switch_to(self, tab):
        self.page.locator(".workflow-tabs").get_by_text(tab, exact=True).click()

    def load_graph(self, graph, name):
        """From the API's format, in a new tab. Only Kiln's nodes are left open."""
        self.load(
            {"id": str(uuid.uuid4()), "nodes": [], "links": [], "last_node_id": 99, "last_link_id": 0, "version": 0.4},
            name,
        )
        self.page.evaluate(_REWIRE, write_seeded_files(graph))
        self.page.evaluate(_OPEN_KILN_NODES)

    def take_errors(self):
        """Those that Kiln's scripts have thrown since the last call."""
        errors, self._errors[:] = list(self._errors), []
        return [error for error in errors if "/extensions/comfyui-kiln/" in error]

    def load(self, workflow, name=None):
        self.page.evaluate("([workflow, name]) => app.loadGraphData(workflow, true, true, name)", [workflow, name])

    def complaints(self):
        """Such as of a workflow that does not fit the front end's schema."""
        return (
            self.page.locator(".p-toast-message, [role=alert]:not(.kiln-notice)")
            .filter(has_text="workflow")
            .all_inner_texts()
        )

    def load_example(self, name, graph):
        """Open the example, and change it into `graph`, which is in the API's format."""
        self.load(json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8")), name)
        self.page.evaluate(_REWIRE, write_seeded_files(graph))

    def saved(self):
        return json.loads(self.page.evaluate("async () => JSON.stringify((await app.graphToPrompt()).workflow)"))

    def exported(self):
        """What Export (API) would write."""
        return self.page.evaluate("async () => (await app.graphToPrompt()).output")

    def run(self):
        """Press Run. Returns the prompt's id."""
        with self.page.expect_response(_is_queued_prompt) as queued:
            self.page.get_by_test_id("queue-button").get_by_text("Run").click()
        assert not queued.value.json()["node_errors"]
        return queued.value.json()["prompt_id"]

    def history(self, prompt_id):
        """Waits for the prompt's end."""
        return wait_for(lambda: self._server.get(f"/history/{prompt_id}").get(prompt_id))

    def node_text(self, look):
        return self.page.locator(f".kiln-node-text.kiln-{look}:visible")

    def press(self, place, label):
        place.get_by_role("button", name=label).click()

    def clear_cache(self, answer):
        self.press(self.section("Cache"), "Clear")
        self.press(self.page.get_by_role("dialog"), answer)

    def toggle_panel(self):
        self.page.locator(".kiln-tab-button, [data-testid=kiln-tab-button]").click()

    def section(self, title):
        """A part of Kiln's panel, which is opened if need be."""
        if not self.page.locator(".kiln-panel").is_visible():
            self.toggle_panel()
        return self.page.locator(".kiln-panel").get_by_role("region", name=title)

"""Each node says what is true of itself, whichever workflow is open."""

import re

import pytest

from harness import workflow
from locations import PACK_ROOT
from support.twins import open_jobs, settle, wait_for

expect = pytest.importorskip("playwright.sync_api").expect

pytestmark = pytest.mark.slow

COMPILED = re.compile(r"^Compiled")
_CONTRASTS = """() => {
  const paint = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (const colour of ["white", ...colours]) {
      paint.fillStyle = colour;
      paint.fillRect(0, 0, 1, 1);
    }
    const pixel = [...paint.getImageData(0, 0, 1, 1).data];
    const linear = pixel.map((v) => (v > 10 ? ((v / 255 + 0.055) / 1.055) ** 2.4 : v / 3295));
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05;
  };
  const card = document.querySelector(".kiln-card");
  return ["kiln-name", "kiln-muted", "kiln-failed", "kiln-good", "kiln-button"].map((className) => {
    const sample = card.appendChild(Object.assign(document.createElement("span"), { className }));
    const behind = [];
    for (let each = sample; each; each = each.parentElement) behind.unshift(getComputedStyle(each).backgroundColor);
    const ratio = luminance([...behind, getComputedStyle(sample).color]) / luminance(behind);
    sample.remove();
    return Math.max(ratio, 1 / ratio);
  });
}"""
_DELETE_AND_ADD_AGAIN = """() => {
  const [old] = app.graph.findNodesByType("KilnCompileModel");
  const [source, [target]] = [old.getInputNode(0), old.getOutputNodes(0)];
  const node = LiteGraph.createNode(old.type);
  old.widgets.slice(0, 3).forEach(({ value }, place) => (node.widgets[place].value = value));
  node.pos = [...old.pos];
  app.graph.remove(old);
  app.graph.add(node);
  source.connect(0, node, 0);
  node.connect(0, target, target.findInputSlot("model"));
}"""
_NOTE_TEXTS = """box => {
  window.seenTexts = [];
  const note = () => seenTexts.push(box.textContent);
  new MutationObserver(note).observe(box, { childList: true, characterData: true, subtree: true });
}"""


def open_wan(editor, name, kiln_id="2", report=False, options=None, **widgets):
    """In a tab of its own, with the Kiln node under this id."""
    graph = workflow("wan", size=64, steps=1, kiln=widgets, options=options, report=report)
    numbers = {key: str(number) for number, key in enumerate(graph, 20)} | {"kiln": kiln_id}
    for node in graph.values():
        node["inputs"] = {
            key: [numbers[value[0]], value[1]] if isinstance(value, list) else value
            for key, value in node["inputs"].items()
        }
    editor.load_graph({numbers[key]: node for key, node in graph.items()}, name)


def run(editor):
    assert editor.history(editor.run())["status"]["status_str"] == "success"


def test_an_equal_node_in_another_workflow_or_a_subgraph_gets_its_own_status(editor):
    open_wan(editor, "first")
    run(editor)
    expect(editor.node_text("state")).to_have_text(COMPILED)
    open_wan(editor, "second", kiln_id="7")
    expect(editor.node_text("state")).to_be_empty()
    run(editor)
    expect(editor.node_text("state")).to_have_text(COMPILED)

    editor.page.evaluate(_DELETE_AND_ADD_AGAIN)
    expect(editor.node_text("state")).to_be_empty()
    run(editor)
    expect(editor.node_text("state")).to_have_text(COMPILED)

    editor.page.evaluate("void app.graph.convertToSubgraph(new Set(app.graph.findNodesByType('KilnCompileModel')))")
    run(editor)
    editor.page.evaluate("app.canvas.openSubgraph(app.graph.nodes.find(node => node.subgraph).subgraph)")
    expect(editor.node_text("state")).to_have_text(COMPILED)


def test_the_status_outlasts_a_tab_and_a_reload_and_gives_way_to_a_bypass(editor):
    open_wan(editor, "kept")
    run(editor)
    open_wan(editor, "other")
    expect(editor.node_text("state")).to_be_empty()
    editor.switch_to("kept")
    expect(editor.node_text("state")).to_have_text(COMPILED)
    saved = editor.saved()
    editor.reload()
    editor.page.wait_for_timeout(2000)
    # Newer front ends have brought the tab back, and would take the same workflow again for a copy.
    if editor.page.evaluate("app.graph.id") != saved["id"]:
        editor.load(saved, "kept")
    expect(editor.node_text("state")).to_have_text(COMPILED)

    editor.page.evaluate("app.canvas.selectItems([app.graph.getNodeById(2)])")
    for text in ("Bypassed.", COMPILED):
        editor.page.locator("#graph-canvas").press("Control+b")
        expect(editor.node_text("state")).to_have_text(text)


def test_two_tabs_of_one_workflow_each_have_their_own_status(editor, server):
    open_wan(editor, "original")
    history = editor.history(editor.run())
    expect(editor.node_text("state")).to_have_text(COMPILED)
    as_in_its_picture = history["prompt"][3]["extra_pnginfo"]["workflow"]
    assert "original" not in str(as_in_its_picture)
    editor.load(as_in_its_picture, "picture")
    expect(editor.node_text("state")).to_be_empty()
    editor.page.evaluate("void (app.graph.getNodeById(2).widgets[0].value = 'tensorrt')")
    run(editor)
    expect(editor.node_text("state")).to_contain_text("Uncompiled")
    editor.switch_to("original")
    expect(editor.node_text("state")).to_have_text(COMPILED)
    for tab in ("original", "picture"):
        expect(editor.section("Models")).to_contain_text(f"node 2 of {tab}")


def test_the_panel_has_the_balance_and_copies_diagnostics(editor):
    open_wan(editor, "balance")
    run(editor)
    expect(models := editor.section("Models")).to_contain_text(re.compile(r"(saved|lost) \d+ s, and spent \d+ (s|min)"))
    editor.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    editor.press(models, "Copy diagnostics")
    expect(models.get_by_role("status")).to_contain_text("Copied")
    assert "region calls ran compiled" in editor.page.evaluate("navigator.clipboard.readText()")


def test_the_parameters_panel_lists_only_real_inputs(editor):
    open_wan(editor, "parameters")
    if not (toggle := editor.page.get_by_role("button", name="Toggle properties panel")).count():
        pytest.skip("This front end has no such panel.")
    editor.page.evaluate("app.canvas.selectItems([app.graph.getNodeById(2)])")
    # A test before this one may have left it open, on the node's help.
    if not (panel := editor.page.get_by_test_id("properties-panel")).count():
        toggle.first.click()
    panel.get_by_role("tab", name="Parameters").click()
    expect(panel).to_contain_text("on_failure")
    assert "kiln_text" not in panel.inner_text()
    toggle.first.click()


def test_a_build_shows_only_in_its_workflow_and_one_click_ends_it(editor, server, faults):
    settle(server)
    server.post("/kiln/cache/clear")
    faults.set("spin")
    open_wan(editor, "building", kiln_id="2")
    prompt = editor.run()
    expect(editor.node_text("state")).to_contain_text("Compiling")
    open_wan(editor, "bystander")
    widgets = "app.graph.getNodeById(2).widgets.length"
    before, seen = editor.page.evaluate(widgets), len(server.events())
    wait_for(lambda: sum(event["type"] == "kiln.text" for event in server.events()[seen:]) > 2)
    assert editor.page.evaluate(widgets) == before
    expect(editor.node_text("state")).to_be_empty()

    editor.press(editor.section("Models"), "Cancel all")
    assert editor.history(prompt)["status"]["status_str"] == "success"
    assert not open_jobs(server)
    editor.switch_to("building")
    expect(editor.node_text("state")).to_contain_text(re.compile(r"^Uncompiled.*Built 0 of 1; 1 cancelled", re.S))

    prompt = editor.run()
    expect(editor.node_text("state")).to_contain_text("Compiling")
    server.interrupt()
    expect(editor.node_text("state")).to_contain_text("No step has ended")


def queue_builds(editor, server, name, backend):
    """A first run in the background, whose builds are held back. Gives their cards in the panel."""
    settle(server)
    server.post("/kiln/cache/clear")
    server.post("/harness/keep_worker")
    open_wan(editor, name, backend=backend, mode="background")
    run(editor)
    expect(queued := editor.section("Jobs").locator("[data-state=queued]")).to_have_count(len(open_jobs(server)))
    return queued


def test_with_all_builds_but_one_cancelled_it_says_so(editor, server):
    queued = queue_builds(editor, server, "mostly cancelled", "inductor")
    for left in (2, 1):
        editor.press(queued.last, "Cancel")
        expect(queued).to_have_count(left)
    server.post("/harness/release_worker")
    expect(editor.node_text("state")).to_contain_text("Built 1 of 3; 2 cancelled")


def test_a_first_build_counts_up_once_and_keeps_the_result(editor, server):
    queued = queue_builds(editor, server, "first build", "auto")
    assert queued.count() == 3, "one for each kind of block"
    editor.node_text("state").evaluate(_NOTE_TEXTS)
    height = editor.node_text("state").evaluate("box => box.offsetHeight")
    server.post("/harness/release_worker")
    expect(editor.node_text("state")).to_contain_text("Built 3 of 3. The next run uses them.")
    assert editor.node_text("state").evaluate("box => box.offsetHeight") == height
    texts = editor.page.evaluate("seenTexts")
    assert all("Uncompiled" in text and "cancelled" not in text for text in texts)
    counts = [found.groups() for text in texts if (found := re.match(r"Compiling, (\d+) of (\d+)", text))]
    assert counts == sorted(counts) and set(counts) == {("1", "3"), ("2", "3"), ("3", "3")}


def test_advice_names_a_node_by_its_title(editor, server, faults):
    settle(server)
    server.post("/kiln/cache/clear")
    faults.set("stall")
    open_wan(editor, "too slow", options={"timeout_s": 1}, on_failure="error")
    editor.history(editor.run())
    editor.page.keyboard.press("Escape")
    expect(editor.node_text("state")).to_contain_text("Raise timeout_s in Kiln Options")


def test_a_failures_advice_can_be_read_to_its_end(editor, server, faults):
    settle(server)
    server.post("/kiln/cache/clear")
    faults.set("refuse")
    open_wan(editor, "failing", on_failure="error")
    editor.history(editor.run())
    editor.page.keyboard.press("Escape")
    expect(box := editor.node_text("state")).to_contain_text("Choose another backend")
    wait_for(lambda: box.evaluate("box => box.scrollHeight <= box.clientHeight"), timeout=10)


def test_a_report_keeps_its_size_under_nodes_2(editor):
    open_wan(editor, "report", report=True)
    run(editor)
    expect(editor.node_text("report")).to_contain_text("Owner's settings")
    editor.set("Comfy.VueNodes.Enabled", True)
    try:
        box = editor.page.locator("[data-node-id] .kiln-report")
        expect(box).to_contain_text("Owner's settings")
        assert 100 < box.evaluate("box => box.offsetHeight") < 300 < box.evaluate("box => box.scrollHeight")
    finally:
        editor.set("Comfy.VueNodes.Enabled", False)


def test_the_panel_is_legible_has_the_switch_and_rests_when_closed(editor, server):
    open_wan(editor, "panel")
    run(editor)
    models = editor.section("Models")
    models.get_by_text("Last run's report").click()
    expect(models).to_contain_text("region calls ran compiled")
    names = set(re.findall(r"var\((--[\w-]+)", (PACK_ROOT / "web" / "kiln.css").read_text()))
    value_of = "(section, name) => getComputedStyle(section).getPropertyValue(name)"
    assert not [name for name in names if not models.evaluate(value_of, name)], "this front end lacks these colours"
    for palette in ("light", "dark"):
        editor.set("Comfy.ColorPalette", palette)
        wait_for(lambda: min(editor.page.evaluate(_CONTRASTS)) >= 4.5, timeout=10)
    for value in ("everywhere", "nodes"):
        models.get_by_role("switch").click()
        wait_for(lambda value=value: server.status()["settings"]["apply"]["value"] == value, timeout=10)

    editor.toggle_panel()
    editor.page.wait_for_timeout(1500)
    asked = []
    editor.page.on("request", listener := lambda request: asked.append(request.url))
    editor.page.wait_for_timeout(2500)
    editor.page.remove_listener("request", listener)
    assert not [url for url in asked if "/kiln/" in url]


@pytest.mark.parametrize(("words", "place"), [("kiln", 0), ("faster", 0), ("torch compile", 1), ("tensorrt", 0)])
def test_a_search_finds_the_main_node(editor, server, words, place):
    if words != "kiln" and "search_aliases" not in server.get("/object_info/KilnCompileModel")["KilnCompileModel"]:
        pytest.skip("This ComfyUI has no search aliases.")
    editor.command("Workspace.SearchBox.Toggle")
    editor.page.get_by_role("search").get_by_role("combobox").first.fill(words)
    expect(editor.page.get_by_role("option").nth(place)).to_contain_text("Kiln Compile Model", timeout=10_000)

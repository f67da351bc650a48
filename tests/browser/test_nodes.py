import pytest

from locations import PACK_ROOT

expect = pytest.importorskip("playwright.sync_api").expect

EMPTY = {"nodes": [], "links": [], "last_node_id": 0, "last_link_id": 0, "version": 0.4}

pytestmark = pytest.mark.slow


@pytest.fixture
def kiln_nodes(server):
    return {name: node for name, node in server.get("/object_info").items() if name.startswith("Kiln")}


def test_every_node_has_a_help_page_that_covers_its_inputs(server, kiln_nodes):
    assert set(kiln_nodes) == {path.stem for path in (PACK_ROOT / "web" / "docs").iterdir()}
    for name, node in kiln_nodes.items():
        help_page = server.get(f"/extensions/comfyui-kiln/docs/{name}.md").decode()
        for input_name, (_, details) in (node["input"]["required"] | node["input"].get("optional", {})).items():
            for word in (input_name, *details.get("options", ())):
                assert f"`{word}`" in help_page, f"{name} does not explain {word}"


def test_the_node_is_found_by_search_and_opens_its_help(editor):
    page = editor.page
    editor.load(EMPTY)
    # What a double click on the canvas runs. A busy machine would make two single clicks of it.
    page.evaluate("app.extensionManager.command.execute('Workspace.SearchBox.Toggle')")
    page.get_by_role("search").get_by_role("combobox").first.fill("Kiln Compile Model")
    page.get_by_role("option").filter(has_text="Kiln Compile Model").first.click()
    page.wait_for_function("app.graph.nodes.length")
    page.mouse.click(700, 300)

    (node,) = editor.exported().values()
    assert node["class_type"] == "KilnCompileModel"
    assert node["inputs"] == {"backend": "auto", "mode": "background", "on_failure": "fallback"}
    expect(editor.node_text("state")).to_be_empty()

    page.evaluate("app.canvas.selectItems(app.graph.nodes)")
    page.get_by_test_id("info-button").or_(page.get_by_role("button", name="Node Info")).first.click()
    expect(page.get_by_role("heading", name="What the node shows")).to_be_visible()

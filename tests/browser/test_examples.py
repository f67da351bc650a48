import pytest

from harness import has_gpu
from support.twins import wait_for
from workflows.examples import NAMES, api_twin, node_id, seeded

expect = pytest.importorskip("playwright.sync_api").expect

pytestmark = pytest.mark.slow


def without_titles(graph):
    """They differ between versions and languages."""
    return {key: (node["class_type"], node["inputs"]) for key, node in graph.items()}


@pytest.mark.parametrize("name", NAMES)
def test_an_example_opens_from_the_template_browser_and_exports_to_its_twin(editor, name):
    page = editor.page
    page.locator(".templates-tab-button").click()
    page.get_by_role("dialog").get_by_text("comfyui-kiln").first.click()
    card = page.get_by_test_id(f"template-workflow-{name}")
    card.scroll_into_view_if_needed()
    expect(card.locator("img").first).to_have_js_property("naturalWidth", 480)
    card.click()
    # Newer front ends first offer to download the models.
    offer = page.get_by_role("button", name="Just open")
    wait_for(lambda: offer.is_visible() or not page.get_by_role("dialog").count(), timeout=120)
    if offer.is_visible():
        offer.click()
    page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename === name", arg=name)
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert without_titles(editor.exported()) == without_titles(api_twin(name))
    assert not editor.complaints()


def test_a_workflow_saved_with_a_backend_that_is_not_here_opens_and_renders(editor):
    if has_gpu():
        pytest.skip("TensorRT may work on this machine")
    graph = seeded("kiln_wan")
    kiln = node_id(graph, "KilnCompileModel")
    graph[kiln]["inputs"]["backend"] = "tensorrt"
    editor.load_example("kiln_wan", graph)
    editor.load(editor.saved())
    assert editor.exported()[kiln]["inputs"]["backend"] == "tensorrt"

    history = editor.history(editor.run())
    assert history["status"]["status_str"] == "success"
    assert history["outputs"][node_id(graph, "SaveAnimatedWEBP")]["images"]
    expect(editor.node_text("state")).to_contain_text("tensorrt")
    expect(editor.node_text("state")).to_contain_text("uncompiled")

    # The report ends with the problems of the owner's settings.
    expect(editor.node_text("report")).to_contain_text('stall_s = "<img src=x>"')
    expect(editor.page.locator(".kiln-node-text *")).to_have_count(0)
    # Reports name this machine's folders.
    assert "Owner's settings" not in str(editor.saved())

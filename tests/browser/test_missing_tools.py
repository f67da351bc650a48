import pytest

expect = pytest.importorskip("playwright.sync_api").expect


@pytest.mark.slow
def test_the_panel_says_unasked_what_to_install(editor, faults):
    models = editor.section("Models")
    faults.compiler.unlink()
    try:
        expect(models).to_contain_text("Kiln's fastest backend needs the C++ compiler that CXX names")
        expect(models.locator("li pre")).to_contain_text("set CXX")
    finally:
        faults.install_compiler()
    expect(models).not_to_contain_text("To install")

import json

import pytest
from PIL import Image

from comfyui_kiln.cli.workflow_file import read_workflow
from workflows.examples import FOLDER, NAMES, api_twin, seeded

REPLACEABLE = ("Loader", "LoadImage", "CLIPTextEncode", "Empty")


def test_every_example_has_a_twin_and_a_square_thumbnail():
    assert len(NAMES) >= 6
    assert sorted(path.stem for path in (FOLDER / "api").iterdir()) == NAMES
    for name in NAMES:
        with Image.open(FOLDER / f"{name}.jpg") as thumbnail:
            assert (thumbnail.format, thumbnail.width) == ("JPEG", thumbnail.height)


@pytest.mark.parametrize("name", NAMES)
def test_an_example_says_where_each_of_its_files_comes_from(name):
    nodes = json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))["nodes"]
    values = [value for node in api_twin(name).values() for value in node["inputs"].values()]
    offered = [model for node in nodes for model in node["properties"].get("models", ())]
    (note,) = (node["widgets_values"][0] for node in nodes if node["type"] == "MarkdownNote")
    assert {model["name"] for model in offered} == {value for value in values if str(value).endswith(".safetensors")}
    assert all(model["url"].endswith(model["name"]) and model["url"] in note for model in offered)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "kiln_backend_comparison"])
def test_a_twin_suits_kiln_warm_and_any_machine(name):
    graph = read_workflow(FOLDER / "api" / f"{name}.json")
    widgets = [node["inputs"] for node in graph.values() if node["class_type"].startswith("KilnCompile")]
    assert {(inputs["backend"], inputs["on_failure"]) for inputs in widgets} == {("auto", "fallback")}


@pytest.mark.parametrize("name", NAMES)
def test_seeding_leaves_the_rest_of_an_example_alone(name):
    changed = seeded(name)
    for key, node in api_twin(name).items():
        if not any(word in node["class_type"] for word in REPLACEABLE):
            assert changed[key]["class_type"] == node["class_type"]
            assert changed[key]["inputs"] | {"vae": None} == node["inputs"] | {"vae": None}

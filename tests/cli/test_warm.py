import json
import sys
from pathlib import Path

import pytest

from cli.installs import Install
from comfyui_kiln.cli.workflow_file import as_under_the_switch, read_workflow, variant
from comfyui_kiln.system.commands import python_command
from harness import ComfyServer, add_node, lora, workflow
from locations import PACK_ROOT, comfyui_path

OTHER_MACHINE = {"PYTHONPATH": Path(__file__).parent / "other_machine"}
# Leaves IREE as the one backend, which builds several times sooner than Inductor.
NO_CXX = {"CXX": "no-such-compiler"}
EXAMPLES = [path for path in sorted(PACK_ROOT.glob("workflows/api/*.json")) if b"KilnCompile" in path.read_bytes()]


def wan(backend):
    return workflow("wan", size=64, steps=1, cfg=1.0, kiln={"backend": backend, "mode": "background"})


def timings(install):
    """By machine."""
    notes = {}
    for path in install.cache.glob("v*/notes/*/*.json"):
        if (record := json.loads(path.read_bytes())["record"])["kind"] == "timed":
            notes.setdefault(path.parent.name, []).append(record["data"]["speedup"])
    return {machine: sorted(speedups) for machine, speedups in notes.items()}


@pytest.mark.skipif(sys.platform == "darwin", reason="a Mac's id does not follow its name")
@pytest.mark.slow
@pytest.mark.parametrize("tools", [NO_CXX, {}], ids=["iree", "all"])
def test_a_second_machine_builds_and_times_nothing_after_an_import(tmp_path, tools):
    first, second = Install(tmp_path / "first", tools), Install(tmp_path / "second", {**tools, **OTHER_MACHINE})
    code, answer, progress = first.render("warm", wan("auto"))
    assert (code, answer["built"]) == (0, len(first.entries())), progress
    assert "WanAttentionBlock, iree (timing): done" in progress
    assert first.kiln("cache", "export", tmp_path / "fleet.zip").returncode == 0
    assert second.kiln("cache", "import", tmp_path / "fleet.zip").returncode == 0

    code, again, progress = second.render("warm", wan("auto"))
    assert (code, again["built"]) == (0, 0)
    assert progress.splitlines()[1:] == ["Rendering"]
    ((one, measured),), ((other, imported),) = timings(first).items(), timings(second).items()
    assert one != other and imported == measured and len(measured) == answer["built"]


@pytest.mark.slow
def test_check_misses_exactly_the_sizes_that_were_not_warmed(tmp_path):
    install = Install(tmp_path)
    graph = workflow("wan", steps=1, cfg=1.0, kiln={"backend": "iree"}, options={"shapes": "static"})
    sizes = ["--size", "64x64", "--size", "96x64"]
    code, answer, _ = install.render("warm", graph, "--check", *sizes)
    assert (code, answer["built"], install.entries()) == (1, 0, [])
    assert sum(miss.startswith("WanAttentionBlock") for miss in answer["misses"]) == 2

    assert install.render("warm", graph, *sizes)[0] == 0
    code, answer, _ = install.render("warm", graph, "--check", *sizes)
    assert (code, answer["misses"], answer["calls"]["eager"]) == (0, [], 0)
    code, answer, _ = install.render("warm", graph, "--check", "--size", "128")
    assert (code, len(answer["misses"])) == (1, 1)


@pytest.mark.slow
def test_a_failure_is_remembered_for_every_region_until_a_retry(tmp_path):
    settings = {"KILN_RECIPE": '{"iree": "plain"}', "KILN_FLAGS": '{"iree": ["--no-such-flag"]}'}
    install = Install(tmp_path, settings)

    def warm():
        code, answer, progress = install.render("warm", wan("iree"))
        assert code == 1 and "--no-such-flag" in answer["errors"][0]
        return progress

    assert "WanAttentionBlock, iree (plain): failed (compiler)" in warm()
    assert "failed" not in warm()
    assert json.loads(install.kiln("retry", "--json").stdout)["forgotten"] > 0
    assert "failed (compiler)" in warm()


@pytest.mark.slow
def test_whatever_would_leave_the_cache_cold_is_an_error(tmp_path):
    install, graph = Install(tmp_path), wan("iree")
    graph["main_sampler"]["inputs"]["model"] = ["loader", 0]
    code, answer, _ = install.render("warm", graph)
    assert code == 1 and "No model ran through Kiln" in answer["errors"][0]

    graph["loader"]["inputs"]["unet_name"] = "absent.safetensors"
    code, answer, _ = install.render("warm", graph)
    assert code == 2 and "absent.safetensors" in answer["error"]

    code, answer, _ = install.render("warm", graph, env={"KILN_CACHE_DIR": tmp_path / "workflow.json" / "cache"})
    assert code == 1 and "cannot be written" in answer["error"]

    (install.folder / "custom_nodes" / "comfyui-kiln").rename(install.folder / "unlinked")
    code, answer, _ = install.render("warm", graph)
    assert code == 2 and f"`{python_command(PACK_ROOT, 'install', comfyui_path())}`" in answer["error"]


@pytest.mark.slow
def test_a_workflow_without_a_kiln_node_is_warmed_for_the_switch(tmp_path):
    install, graph = Install(tmp_path, NO_CXX), workflow("wan", size=64, steps=1, cfg=1.0)
    code, answer, progress = install.render("warm", graph)
    assert code == 0 and answer["built"] > 0, progress
    env = {**install.env, "KILN_APPLY": "everywhere", "KILN_MODE": "cache-only"}
    with ComfyServer(tmp_path / "server", env=env) as server:
        server.render(graph).checked()
        assert server.status()["misses"] == [] and server.status()["cache_hits"] > 0


def test_the_switchs_nodes_follow_the_last_patch():
    types = {"UNETLoader": ["MODEL"], "LoraLoaderModelOnly": ["MODEL"], "Loader": ["CLIP", "VAE"]}
    graph = workflow("wan", before=[lora("wan")])
    add_node(graph, "both", "Loader", not_a_link=[1, 2, 3])
    add_node(graph, "decode", "VAEDecode", vae=["both", 1])
    changed = as_under_the_switch(graph, lambda name: types.get(name, []))
    added = [changed[changed[name]["inputs"][wire][0]] for name, wire in (("main_sampler", "model"), ("decode", "vae"))]
    assert [node["class_type"] for node in added] == ["KilnCompileModel", "KilnCompileVAE"]
    assert (added[0]["inputs"]["model"], len(changed)) == (["before_0", 0], len(graph) + 2)
    assert as_under_the_switch(wan("auto"), lambda name: types.get(name, [])) == wan("auto")


def test_a_flag_that_comfyui_refuses_is_named(kiln, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    code, _, complaint = kiln("warm", EXAMPLES[0], "--comfyui", comfyui_path(), "--", "--no-such-flag")
    assert code == 1 and "unrecognized arguments: --no-such-flag" in complaint


def test_the_editors_format_is_refused_with_the_way_to_export(kiln):
    code, _, complaint = kiln("warm", PACK_ROOT / "workflows" / EXAMPLES[0].name)
    assert code == 2 and "editor's format" in complaint and "Export (API)" in complaint


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is not JSON"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "is a picture"),
        ('{\n"1": "café"}'.encode("cp1252"), "line 2 is not in UTF-8"),
        (b'{"1": ' + b"[" * 600 + b"]" * 600 + b"}", "more than 100 levels"),
        (b"[1]", "is not a workflow"),
        (b'{"7": {"inputs": {}}}', 'node "7"'),
    ],
    ids=["empty", "picture", "cp1252", "nested", "list", "no class"],
)
def test_what_is_no_workflow_is_refused_before_comfyui_starts(kiln, tmp_path, content, cause):
    (tmp_path / "file.json").write_bytes(content)
    code, progress, complaint = kiln("warm", "file.json")
    assert (code, progress) == (2, "") and cause in complaint and "file.json" in complaint


def test_a_huge_workflow_is_refused_unread(kiln, tmp_path):
    with (tmp_path / "file.json").open("wb") as file:
        file.truncate(129 << 20)
    code, _, complaint = kiln("warm", "file.json")
    assert code == 2 and "limit of 128 MB" in complaint


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_request_body_in_any_encoding_is_read(tmp_path, encoding):
    (tmp_path / "body.json").write_text(json.dumps({"prompt": wan("auto"), "client_id": "é"}), encoding=encoding)
    assert read_workflow(tmp_path / "body.json") == wan("auto")


@pytest.mark.parametrize(
    "example", [path for path in EXAMPLES if "upscale" not in path.stem], ids=lambda path: path.stem
)
def test_every_example_that_samples_can_be_given_a_size(example):
    nodes = variant(read_workflow(example), (640, 384), None).values()
    sizes = {(node["inputs"]["width"], node["inputs"]["height"]) for node in nodes if "batch_size" in node["inputs"]}
    assert sizes == {(640, 384)}

import json

import pytest
import torch


def findings(answer):
    return {finding["backend"]: finding for finding in json.loads(answer)["backends"]}


def test_one_working_backend_is_enough_and_a_missing_compiler_has_its_fix(kiln, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("KILN_STALL_S", "soon")
    code, answer, _ = kiln("doctor", "--device", "cpu", "--json")
    found = findings(answer)
    assert code == 0
    assert [found[name]["state"] for name in ("iree", "inductor", "tensorrt")] == ["works", "missing", "unsupported"]
    assert "no-such-compiler" in found["inductor"]["detail"] and "set CXX" in found["inductor"]["fixes"][0]
    assert json.loads(answer)["verdict"] == "Kiln can compile for cpu with iree."
    assert "KILN_STALL_S" in json.loads(answer)["problems"][0]


def test_without_any_compiler_it_fails_and_names_the_command_that_installs_one(kiln, tmp_path, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    code, text, _ = kiln("doctor", "--device", "cpu", "--backend", "inductor")
    assert code == 1
    assert any(fix in text for fix in ("apt-get install g++", "winget install", "xcode-select --install"))


@pytest.mark.parametrize(("kind", "name"), [("mps", "Apple's GPU"), ("xpu", "Arc B580")])
def test_a_gpu_that_kiln_does_not_serve_is_named_and_not_passed_over(kiln, monkeypatch, kind, name):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device(kind))
    monkeypatch.setattr(torch.xpu, "get_device_name", lambda _: "Arc B580")
    code, answer, _ = kiln("doctor", "--json")
    assert (code, json.loads(answer)["device"]) == (1, kind)
    assert {finding["state"] for finding in findings(answer).values()} == {"unsupported"}
    assert name in json.loads(answer)["verdict"] and "uncompiled" in json.loads(answer)["verdict"]


def test_a_device_that_is_not_there_is_refused(kiln):
    code, _, complaint = kiln("doctor", "--device", "cuda:99")
    assert code == 2 and "cuda:99 cannot be used" in complaint


@pytest.mark.slow
def test_inductor_works(kiln):
    code, answer, _ = kiln("doctor", "--backend", "inductor", "--json")
    assert (code, findings(answer)["inductor"]["state"]) == (0, "works")


@pytest.mark.slow
def test_a_flag_of_the_owners_that_breaks_builds_is_found(kiln, monkeypatch):
    monkeypatch.setenv("KILN_FLAGS", '{"iree": ["--no-such-flag"]}')
    code, text, _ = kiln("doctor", "--backend", "iree")
    assert code == 1 and "Unknown command line argument '--no-such-flag'" in text

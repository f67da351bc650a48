"""The routes behind the panel, and the metrics. These need no browser."""

import re

import pytest

from harness import ServerError, has_gpu, workflow
from support.servers import start_server

SAMPLE = re.compile(r'(kiln_\w+)((?:\{\w+="[\w-]+"(?:,\w+="[\w-]+")*\})?) (\d+)')


def read_metrics(server):
    """Each sample's value, by its name and labels."""
    lines = server.get("/kiln/metrics").decode().splitlines()
    typed = {line.split()[2] for line in lines if re.fullmatch(r"# TYPE \w+ (counter|gauge)", line)}
    samples = [SAMPLE.fullmatch(line) for line in lines if not line.startswith("#")]
    assert all(sample and sample[1] in typed for sample in samples)
    return {sample[1] + sample[2]: int(sample[3]) for sample in samples}


@pytest.mark.slow
def test_the_metrics_follow_a_render(server):
    if has_gpu():
        pytest.skip("TensorRT may work on this machine")
    before = read_metrics(server)
    server.post("/kiln/retry")
    server.render(workflow("wan", kiln={"backend": "tensorrt"})).checked()
    after, status = read_metrics(server), server.status()

    eager, failed = 'kiln_region_calls_total{path="eager"}', 'kiln_jobs{backend="tensorrt",state="failed"}'
    assert after[eager] == status["calls"]["eager"] > before[eager]
    assert after[failed] == after['kiln_failed_jobs{backend="tensorrt",kind="unavailable"}'] == before[failed] + 1
    assert after["kiln_compiles_total"] == status["compiles"]
    assert after["kiln_cache_size_bytes"] == server.get("/kiln/cache")["size_bytes"]
    assert after["kiln_cache_limit_bytes"] == status["settings"]["cache_gb"]["value"] * 2**30


@pytest.mark.parametrize("route", ["/kiln/cache/clear", "/kiln/retry", "/kiln/jobs/0/cancel"])
def test_a_get_changes_nothing(server, route):
    with pytest.raises(ServerError, match=r"answered 40[45]"):
        server.get(route)


@pytest.mark.parametrize("job_id", ["0123456789ab", "..%2F..%2Fserver.log"])
def test_only_a_listed_job_has_a_reproducer(server, job_id):
    with pytest.raises(ServerError, match="answered 404"):
        server.get(f"/kiln/jobs/{job_id}/reproducer")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["cache-only", "off"])
def test_the_owners_mode_keeps_the_doctor_from_compiling(tmp_path, mode):
    with start_server(tmp_path, env={"KILN_MODE": mode}) as server:
        for route in ["/kiln/doctor", "/kiln/cache/clear"] if mode == "cache-only" else ["/kiln/doctor"]:
            with pytest.raises(ServerError, match=f"answered 403.*mode is {mode}"):
                server.post(route)
        checkup = server.get("/kiln/doctor")
        assert (checkup["running"], checkup["backends"]) == (False, [])

"""Container limits, read from copies of the files that the kernel shows: a test may not set a real one."""

import sys
from functools import partial

import psutil
import pytest

from comfyui_kiln.watchdog import available_memory, cgroup

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has control groups")
MB = 2**20


@pytest.fixture
def container(tmp_path):
    """Lays out /proc/self and a mounted hierarchy, and gives the former."""

    def lay_out(membership, filesystem, files, mounted_root="/"):
        proc, mount = tmp_path / "proc", tmp_path / "c groups"
        proc.mkdir()
        (proc / "cgroup").write_text(f"3:cpu,cpuacct:/elsewhere\n{membership}\n")
        escaped = str(mount).replace(" ", r"\040")
        (proc / "mountinfo").write_text(
            f"22 1 8:1 / / rw - ext4 /dev/sda1 rw\n36 22 0:32 {mounted_root} {escaped} rw shared:9 - {filesystem}\n"
        )
        for name, content in files.items():
            (mount / name).parent.mkdir(parents=True, exist_ok=True)
            (mount / name).write_text(f"{content}\n")
        return proc

    return lay_out


def test_v2_counts_the_page_cache_as_free(container):
    stat = f"anon {100 * MB}\ninactive_file {500 * MB}\nactive_file {300 * MB}"
    files = {"memory.max": 1000 * MB, "memory.current": 900 * MB, "memory.stat": stat}
    assert cgroup.headroom(container("0::/", "cgroup2 cgroup2 rw", files)) == 900 * MB


def test_the_tightest_ancestor_counts(container):
    files = {
        "pod/app/memory.max": "max",
        "pod/app/memory.current": 100 * MB,
        "pod/memory.max": 900 * MB,
        "pod/memory.high": 500 * MB,
        "pod/memory.current": 300 * MB,
    }
    assert cgroup.headroom(container("0::/pod/app", "cgroup2 cgroup2 rw", files)) == 200 * MB


@pytest.mark.parametrize("mounted_root", ["/docker/abc", "/another/name"])
def test_v1_with_only_the_containers_group_mounted(container, mounted_root):
    files = {
        "memory.limit_in_bytes": 1000 * MB,
        "memory.usage_in_bytes": 700 * MB,
        "memory.stat": f"inactive_file 0\ntotal_inactive_file {200 * MB}",
        "memory.oom_control": "oom_kill_disable 0\noom_kill 2",
    }
    proc = container("4:memory:/docker/abc", "cgroup cgroup rw,memory", files, mounted_root)
    assert (cgroup.headroom(proc), cgroup.oom_kills(proc)) == (500 * MB, 2)


def test_no_limit(container, tmp_path):
    proc = container("0::/", "cgroup2 cgroup2 rw", {"memory.max": "max", "memory.current": MB})
    assert (cgroup.headroom(proc), cgroup.oom_kills(proc)) == (None, None)
    assert cgroup.headroom(tmp_path / "no proc") is None


@pytest.mark.parametrize(("used", "free"), [(4 * MB, 60 * MB), (70 * MB, 0)])
def test_the_container_bounds_available_memory(container, monkeypatch, used, free):
    proc = container("0::/", "cgroup2 cgroup2 rw", {"memory.max": 64 * MB, "memory.current": used})
    monkeypatch.setattr(cgroup, "headroom", partial(cgroup.headroom, proc))
    assert available_memory() == free


def test_this_machine():
    assert 0 < available_memory() < psutil.virtual_memory().total


def test_a_kill_by_the_kernel_is_a_lack_of_memory(container, monkeypatch, started, limits, tmp_path):
    proc = container("0::/", "cgroup2 cgroup2 rw", {"memory.events": "oom 1\noom_kill 1"})
    monkeypatch.setattr(cgroup, "oom_kills", partial(cgroup.oom_kills, proc))
    child = started("mark=ready", "sleep")
    (tmp_path / "c groups" / "memory.events").write_text("oom 2\noom_kill 2\n")
    psutil.Process(child.pid).kill()
    assert child.watch(limits()).kind == "memory"

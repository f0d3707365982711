"""Default threads and memory, on made-up sysfs and cgroup trees."""

import os
import subprocess
from types import SimpleNamespace

import pytest

from tilefill import host


def each_cpu(name, values):
    return {f"sys/devices/system/cpu/cpu{cpu}/{name}": value for cpu, value in enumerate(values)}


def memory_v2(group, limit, usage, statistics):
    files = {"max": limit, "current": usage, "stat": statistics}
    return V2 | {f"sys/fs/cgroup/{group}/memory.{name}": text for name, text in files.items()}


def plant(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


V1, V2 = {"proc/self/cgroup": "3:cpu,cpuacct:/a\n2:memory:/a"}, {"proc/self/cgroup": "0::/a/b"}
V1_PERIOD = {"sys/fs/cgroup/cpu/a/cpu.cfs_period_us": 100}
MACHINES = {
    "nothing known": ({}, 8),
    "hyperthreads": (each_cpu("topology/thread_siblings_list", ["0,4", "1,5", "2,6", "3,7"] * 2), 4),
    "phone": (each_cpu("cpu_capacity", [300, 300, 300, 800, 800, 800, 800, 1024]), 5),
    "slow clocks": (each_cpu("cpufreq/cpuinfo_max_freq", [1000] * 6 + [3000] * 2), 2),
    "no quota": (V2 | {"sys/fs/cgroup/a/b/cpu.max": "max 100"}, 8),
    "a parent's quota": (V2 | {"sys/fs/cgroup/a/b/cpu.max": "600 100", "sys/fs/cgroup/a/cpu.max": "250 100"}, 2),
    "under one core": (V2 | {"sys/fs/cgroup/cpu.max": "10 100"}, 1),
    "v1 quota": (V1 | V1_PERIOD | {"sys/fs/cgroup/cpu/a/cpu.cfs_quota_us": 300}, 3),
    "v1 without": (V1 | V1_PERIOD | {"sys/fs/cgroup/cpu/a/cpu.cfs_quota_us": -1}, 8),
}


@pytest.mark.parametrize("name", MACHINES)
def test_default_threads(tmp_path, monkeypatch, name):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _pid: set(range(8)), raising=False)
    files, threads = MACHINES[name]
    assert host.default_threads(plant(tmp_path, files)) == threads


def test_little_cores_count_when_affinity_allows_no_others(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _pid: {0, 1, 2}, raising=False)
    assert host.default_threads(plant(tmp_path, MACHINES["phone"][0])) == 3


@pytest.mark.parametrize(
    "files",
    [
        V1 | {"sys/fs/cgroup/memory/a/memory.limit_in_bytes": 5000},
        V2 | {"sys/fs/cgroup/a/b/memory.max": "max", "sys/fs/cgroup/a/memory.max": 5000},
    ],
)
def test_memory_limit(tmp_path, files):
    assert host.available_memory(plant(tmp_path, files)) == 5000


@pytest.mark.parametrize(
    ("files", "available"),
    [
        (memory_v2("a", 5000, 3000, "anon 2300\nfile 700\nactive_file 200\ninactive_file 400"), 2600),
        (memory_v2("a", 9000, 8000, "") | memory_v2("a/b", 5000, 1000, ""), 1000),  # siblings fill the parent
        (memory_v2("a", 5000, 5100, "anon 5100"), 0),
        (
            V1
            | {
                "sys/fs/cgroup/memory/a/memory.limit_in_bytes": 5000,
                "sys/fs/cgroup/memory/a/memory.usage_in_bytes": 3000,
                "sys/fs/cgroup/memory/a/memory.stat": "active_file 1\ntotal_active_file 200\ntotal_inactive_file 400",
            },
            2600,
        ),
    ],
)
def test_used_memory_is_not_available_but_cached_files_are(tmp_path, files, available):
    assert host.available_memory(plant(tmp_path, files)) == available


def test_a_mac_is_asked_for_its_performance_cores_and_its_name(tmp_path, monkeypatch):
    answers = {"hw.perflevel0.physicalcpu": "37\n", "machdep.cpu.brand_string": "Apple M2\n"}
    monkeypatch.setattr(host, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(host, "_read", lambda _path: "")
    monkeypatch.setattr(subprocess, "run", lambda command, **_: SimpleNamespace(stdout=answers[command[-1]]))
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert (host.default_threads(tmp_path), host.cpu_name()) == (37, "Apple M2")

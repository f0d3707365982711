"""Default threads and memory, on made-up sysfs and cgroup trees."""

import os

import pytest

from tilefill import host


def each_cpu(name, values):
    return {f"sys/devices/system/cpu/cpu{cpu}/{name}": value for cpu, value in enumerate(values)}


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

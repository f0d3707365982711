"""What this machine offers: cores, memory and a name."""

import contextlib
import ctypes
import gc
import os
import platform
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

# Cores below this share of the fastest one's capacity hold a pass back more than they help it.
_LITTLE_CORE = 0.6


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="ascii", errors="replace").strip()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _read(path)
    return int(text) if text.isdigit() else None


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's control groups and their ancestors, in both hierarchies. Any of them may set a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(group.lstrip("/"))
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (mount / level for level in (relative, *relative.parents))


def _cpu_quotas(root: Path) -> Iterator[float]:
    for group in _cgroups("cpu", root):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        if not quota:
            quota, period = _read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            yield int(quota) / int(period)


def _fast_cores(cpus: set[int], root: Path) -> int:
    folders = [root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in cpus]
    speeds = [_number(cpu / "cpu_capacity") or _number(cpu / "cpufreq/cpuinfo_max_freq") or 0 for cpu in folders]
    fast = [cpu for cpu, speed in zip(folders, speeds, strict=True) if speed >= _LITTLE_CORE * max(speeds)]
    return len({_read(cpu / "topology/thread_siblings_list") or cpu.name for cpu in fast})


def default_threads(root: Path = Path("/")) -> int:
    """One for each fast physical core that affinity allows, within the container's quota."""
    if hasattr(os, "sched_getaffinity"):
        cores = _fast_cores(os.sched_getaffinity(0), root)
    else:
        cores = psutil.cpu_count(logical=False) or 1
    return max(1, int(min([cores, *_cpu_quotas(root)])))


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can be had without swapping, within the container's limit."""
    limits = [
        _number(group / name) for group in _cgroups("memory", root) for name in ("memory.max", "memory.limit_in_bytes")
    ]
    return min([psutil.virtual_memory().available, *(limit for limit in limits if limit)])


def peak_memory() -> int:
    """The most that this process has had resident, mapped weights included."""
    # Linux's getrusage inherits the parent's peak across exec, so its own counter comes first.
    for line in _read(Path("/proc/self/status")).splitlines():
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def resident_memory() -> int:
    return int(psutil.Process().memory_info().rss)


def release_free_memory() -> None:
    """glibc keeps what has been freed, and it counts as resident."""
    gc.collect()
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def cpu_name() -> str:
    with contextlib.suppress(StopIteration):
        line = next(line for line in _read(Path("/proc/cpuinfo")).splitlines() if line.startswith("model name"))
        return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()

"""The number of usable cores, and the default number of workers."""

import contextlib
import math
import os
from pathlib import Path

# Preprocessing partly holds the GIL, so more threads would only contend for it.
MAX_THREADS = 4
MAX_DEFAULT_WORKERS = 8


def count_workers(requested: int | None, gpus: int) -> int:
    return requested or gpus or min(count_usable_cpus(), MAX_DEFAULT_WORKERS)


def count_usable_cpus(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The number of cores in this process's affinity mask, limited by its cgroup quota."""
    count = os.process_cpu_count() or 1
    for files in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:  # cgroup v2, then v1.
        with contextlib.suppress(OSError):
            quota, period = " ".join((cgroups / file).read_text() for file in files).split()
            return min(count, math.ceil(int(quota) / int(period))) if quota.isdecimal() else count
    return count

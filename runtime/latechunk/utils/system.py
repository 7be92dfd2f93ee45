"""Query CPU core counts and process memory."""

from pathlib import Path

from joblib import cpu_count


def count_usable_cores() -> int:
    """Count the physical cores within the CPU affinity and the container's CPU quota."""
    return int(min(cpu_count(), cpu_count(only_physical_cores=True)))


def read_peak_rss(pid: int) -> int:
    """Return the peak resident set size of process `pid`, in bytes."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def reset_peak_rss(pid: int) -> None:
    """Reset the peak resident set size of process `pid` to its current value."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")

"""How much memory this process uses."""

import mmap
import sys
from pathlib import Path


def resident_megabytes() -> float:
    if sys.platform == "linux":
        # Not the peak from getrusage(), which Linux carries over from the parent process.
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20
    else:  # noqa: RET505
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak / (2**20 if sys.platform == "darwin" else 2**10)

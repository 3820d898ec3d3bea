"""Prints the totals of a Meson test log, counting GoogleTest's cases where Meson counts programs."""

import json
import re
import sys
from pathlib import Path


def reported(output: str, verdict: str) -> int:
    """The count in GoogleTest's summary, which each rank of an MPI test may print."""
    return max(map(int, re.findall(rf"\[ +{verdict} +\] (\d+) tests?\b", output)), default=0)


def main(log: Path) -> None:
    passed = failed = skipped = 0
    for line in log.read_text().splitlines():
        program = json.loads(line)
        output = program.get("stdout") or ""
        good, bad, unrun = (reported(output, verdict) for verdict in ("PASSED", "FAILED", "SKIPPED"))
        if program["result"] not in {"OK", "SKIP", "EXPECTEDFAIL"}:
            bad = max(bad, 1)  # a crash prints no summary
        elif program["result"] == "SKIP":
            unrun = max(unrun, 1)
        elif "[  PASSED  ]" not in output:
            good = 1
        passed, failed, skipped = passed + good, failed + bad, skipped + unrun
    print(f"{passed} passed, {failed} failed" + (f", {skipped} skipped" if skipped else ""))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

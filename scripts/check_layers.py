"""Fails if a file includes a layer that is built on its own. Takes paths from the project's root."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

LAYERS = ["core", "autograd", "nn", "dist", "trainers"]
INCLUDE = re.compile(r'\s*#\s*include\s*(?:<quern/|"(?:\.\./)*(?:quern/)?)(\w+)/')


def faults(path: Path) -> Iterator[str]:
    layer = path.parts[0]
    if layer not in LAYERS:
        return
    forbidden = [*LAYERS[LAYERS.index(layer) + 1 :], "tests"]
    for number, line in enumerate(path.read_text().splitlines(), start=1):
        if (match := INCLUDE.match(line)) and match[1] in forbidden:
            yield f"{path}:{number}: {layer} may not include {match[1]}"


if __name__ == "__main__":
    sys.exit("\n".join(fault for name in sys.argv[1:] for fault in faults(Path(name))) or None)

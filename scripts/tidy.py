"""Runs clang-tidy on the given files, on every core, and prints each finding once. Run from the project's root.

Arguments: the folder of the GCC whose standard library to use, and the files.
clang cannot read nvcc's command lines, so only the include paths and macros are taken from build/.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

BUILD = Path("build").resolve()
SOURCES = {".cpp", ".cu"}
CUDA = {".cu", ".cuh"}
# Stores with a cache hint, which nvcc has and clang's CUDA headers lack.
PRELUDE = BUILD / "tidy-prelude.cuh"
INTRINSICS = "".join(f"template <class T> __device__ void __st{hint}(T*, T);\n" for hint in ("wb", "cg", "cs"))


def preprocessor_flags(command: str) -> list[str]:
    flags = []
    words = iter(shlex.split(command))
    for word in words:
        if match := re.fullmatch(r"(-I|-isystem)=?(.*)", word):
            flags += [match[1], os.path.normpath(BUILD / (match[2] or next(words)))]
        elif word.startswith(("-D", "-march=")):
            flags.append(word)
    return flags


def read_units() -> dict[Path, list[str]]:
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    return {(BUILD / entry["file"]).resolve(): preprocessor_flags(entry["command"]) for entry in entries}


def flags_for(path: Path, units: dict[Path, list[str]], gcc: Path) -> list[str]:
    """A file that the build does not compile, such as a header, borrows from the nearest one that it does."""
    own = path.resolve()
    nearest = max(units, key=lambda unit: len(os.path.commonpath([unit, own])))
    language = ["-xc++", "-std=c++23"]
    if path.suffix in CUDA:
        toolkit = Path(shutil.which("nvcc") or "").resolve().parent.parent
        language = ["-xcuda", "-std=c++20", "--cuda-host-only", "--cuda-gpu-arch=sm_90", f"--cuda-path={toolkit}"]
        language += ["-isystem", str(toolkit / "include" / "cccl"), "-include", str(PRELUDE)]
    # Last come the libraries that only other units use, and GCC's own folder, for omp.h.
    libraries = {folder for flags in units.values() for flag, folder in pairwise(flags) if flag == "-isystem"}
    last = [f"-idirafter{folder}" for folder in [*sorted(libraries), gcc / "include"]]
    return [*language, f"--gcc-install-dir={gcc}", "-w", *units[nearest], *last]


def tidy(path: Path, units: dict[Path, list[str]], gcc: Path) -> list[str]:
    command = ["clang-tidy-22", "--quiet", str(path), "--", *flags_for(path, units, gcc)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode == 0:
        return []
    output = result.stdout.replace(f"{Path.cwd()}/", "").replace("include/quern/", "")
    findings = [part for part in re.split(r"(?m)^(?=\S+:\d+:\d+: error:)", output) if part]
    return findings or [f"{path}: clang-tidy failed\n{result.stderr}"]


def included_names(paths: list[Path]) -> set[str]:
    return {name for path in paths for name in re.findall(r"#include <(?:quern/)?(\S+)>", path.read_text())}


def main(gcc: Path, paths: list[Path]) -> int:
    units = read_units()
    PRELUDE.write_text("#pragma clang system_header\n" + INTRINSICS)
    if not any(unit.suffix in CUDA for unit in units):
        print("clang-tidy: this build has no CUDA, so the code that needs it is left out", file=sys.stderr)
        paths = [path for path in paths if not needs_cuda(path, units)]
    # A header is checked as part of the files that include it.
    included = included_names(paths)
    paths = [path for path in paths if path.suffix in SOURCES or str(path) not in included]

    seen: set[str] = set()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for findings in pool.map(lambda path: tidy(path, units, gcc), paths):
            for finding in findings:
                headline = finding.partition("\n")[0]
                if headline not in seen:
                    seen.add(headline)
                    print(finding, end="", flush=True)
    return 1 if seen else 0


def needs_cuda(path: Path, units: dict[Path, list[str]]) -> bool:
    return path.suffix in CUDA or "cuda" in path.parts or (path.suffix in SOURCES and path.resolve() not in units)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), [Path(name) for name in sys.argv[2:]]))

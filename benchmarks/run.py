#!/usr/bin/env python3
"""Times workloads through `train`, as users run it, on random tokens.

    benchmarks/run.py llama-1b moe-2.7b --profile training.micro_batch_size=8

A word with "=" is an override for every workload. With --link or --library, that program of this folder runs instead.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from array import array
from collections import Counter
from pathlib import Path

HERE = Path(__file__).resolve().parent
WARM_UP_STEPS = 3
LEAST_STEPS = 4
LEAST_SECONDS = 2
DISTINCT_HELP = "draw from only so many tokens, which skews the routing"


def config_words(workload: Path, overrides: list[str], args: argparse.Namespace, folder: Path) -> list[str]:
    sizes = re.findall(r"vocab_size[:=] *(\d+)", " ".join([workload.read_text(), *overrides]))
    tokens = folder / "tokens.bin"
    draw = random.Random(0)
    ids = array("I", draw.choices(range(1, 1 + args.distinct if args.distinct else int(sizes[-1])), k=1 << 21))
    for end in draw.sample(range(len(ids)), len(ids) // args.documents if args.documents else 0):
        ids[end] = 0
    tokens.write_bytes(ids)
    common = [f"data.train={tokens}", "data.token_dtype=uint32", f"run.dir={folder}/run", "training.steps=1000000"]
    return [
        str(workload),
        *common,
        "optimizer.lr=1e-5",
        "logging.interval=1",
        "checkpoint.interval=1000000",
        *(["data.document_mask=true", "model.eos_token_id=0"] if args.documents else []),
        *overrides,
    ]


def time_train(command: list[str], warm_up: int) -> float:
    """Stops the run once it has taken enough steps, and returns the seconds until the end of its first."""
    launched = time.monotonic()
    ends: list[float] = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as train:
        for line in train.stdout or []:
            if re.match(r"step \d+/", line):
                ends.append(time.monotonic())
            if len(ends) >= warm_up + LEAST_STEPS and ends[-1] - ends[warm_up - 1] >= LEAST_SECONDS:
                train.kill()
                return ends[0] - launched
    raise RuntimeError("train ended early")


def print_profile(trace: Path, by_module: bool) -> None:
    times: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    for event in json.loads(trace.read_text())["traceEvents"]:
        if "call" in event.get("args", {}):
            call = re.sub(r" \d+:|model\.|transformer\.|\.\d+", "", event["args"]["call"]) if by_module else ""
            times[f"{event['name']:24} {call}"] += event["dur"]
            launches[f"{event['name']:24} {call}"] += 1
    for kind, microseconds in times.most_common():
        if (share := microseconds / times.total()) >= 0.001:
            print(f"  {microseconds / 1e3:9.3f} ms {share:6.1%} {launches[kind]:5}  {kind}")
    print(f"  {times.total() / 1e3:9.3f} ms in the {launches.total()} launches of one eager step")


def measure(args: argparse.Namespace, name: str, overrides: list[str], folder: Path) -> None:
    words = config_words(HERE / "workloads" / f"{name}.yaml", overrides, args, folder)
    if args.library:
        subprocess.run([args.build / "benchmarks/library", *words], check=True)
        return
    if args.link is not None:
        subprocess.run([args.build / "benchmarks/modelled_link", *args.link.split(), *words], check=True)
        return
    warm_up = WARM_UP_STEPS + (2 if args.profile else 0)
    start = time_train([f"{args.build}/train", *words, *(["logging.trace_steps=3"] if args.profile else [])], warm_up)
    steps = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().split("\n")[warm_up:-1]]

    def mean(key: str) -> float:
        return statistics.harmonic_mean([float(step.get(key, 0)) for step in steps])

    speed = f"{mean('perf/tokens_per_sec'):11,.0f} tok/s   mfu {mean('perf/mfu'):5.1%}"
    memory, loss = steps[-1]["mem/peak_gib"], steps[-1]["train/loss"]
    load = f"   largest load {steps[-1]['moe/max_load']:.1f}" if "moe/max_load" in steps[-1] else ""
    print(f"{name:12} {speed}   {memory:5.1f} GiB   first step ended at {start:4.1f} s   loss {loss:.3f}{load}")
    if args.profile:
        print_profile(folder / "run/trace-step3-rank0.json", args.profile > 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", help="names in benchmarks/workloads, by default all, and overrides")
    parser.add_argument("--profile", "-p", action="count", default=0, help="time by kernel; twice for by module too")
    parser.add_argument("--link", metavar="OPTIONS", help="those of benchmarks/modelled_link, as one word")
    parser.add_argument("--library", action="store_true", help="dist::Step, evaluation and a loop written by hand")
    parser.add_argument("--documents", type=int, metavar="LENGTH", help="pack documents of this mean length")
    parser.add_argument("--distinct", type=int, metavar="COUNT", help=DISTINCT_HELP)
    parser.add_argument("--build", type=Path, default=HERE.parent / "build")
    args = parser.parse_intermixed_args()
    overrides = [word for word in args.words if "=" in word]
    names = [word for word in args.words if "=" not in word]
    status = 0
    for name in names or sorted(path.stem for path in (HERE / "workloads").glob("*.yaml")):
        with tempfile.TemporaryDirectory() as folder:
            try:
                measure(args, name, overrides, Path(folder))
            except (OSError, RuntimeError, subprocess.CalledProcessError) as error:
                print(f"{name}: {error}", file=sys.stderr)
                status = 1
        sys.stdout.flush()
    return status


if __name__ == "__main__":
    sys.exit(main())

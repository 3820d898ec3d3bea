#!/usr/bin/env python3
"""Times the workloads of benchmarks/run.py in a tuned PyTorch trainer. It needs PyTorch 2.11 and PyYAML.

    benchmarks/pytorch.py llama-1b moe-2.7b training.micro_batch_size=8

Each block and the loss are compiled. Master weights and moments are fp32, under bf16 autocast on a GPU. Attention is
cuDNN's, experts use grouped products, gradients are clipped, and AdamW is fused. A word with "=" is an override for
every workload; training.cuda_graph=step replays each whole step as one graph, which pays where steps are short.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from pytorch_model import Decoder, Shape, read_shape
from run import DISTINCT_HELP, HERE, LEAST_SECONDS, LEAST_STEPS, WARM_UP_STEPS
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


@dataclass(frozen=True)
class Job:
    shape: Shape
    seq_len: int
    batch: int
    microbatch: int
    device: str
    dtype: torch.dtype
    graph: bool
    max_grad_norm: float
    lr: float
    evaluates: bool


def read_job(workload: Path, overrides: list[str], evaluates: bool) -> Job:
    """Refuses a key that it would ignore, since the two sides would then do different work."""
    sections: dict[str, dict[str, Any]] = yaml.safe_load(workload.read_text())
    for override in overrides:
        path, value = override.split("=", 1)
        section, _, key = path.partition(".")
        sections.setdefault(section, {})[key] = yaml.safe_load(value)

    def take(path: str, default: Any = None, choices: tuple[str, ...] = ()) -> Any:
        section, key = path.split(".")
        value = sections.get(section, {}).pop(key, default)
        if choices and value not in choices:
            raise ValueError(f"{path} is {value}, and must be one of {', '.join(choices)}")
        return value

    device = take("run.device", "auto", ("auto", "cpu", "cuda"))
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    precision = take("training.precision", "auto", ("auto", "bf16", "fp32"))
    batch = take("training.global_batch_size")
    job = Job(
        read_shape(sections["model"]),
        take("data.seq_len"),
        batch,
        take("training.micro_batch_size", batch),
        device,
        torch.bfloat16 if precision == "bf16" or (precision, device) == ("auto", "cuda") else torch.float32,
        take("training.cuda_graph", "none", ("auto", "none", "step")) == "step" and device == "cuda",
        float(take("training.max_grad_norm", 1)),
        float(take("optimizer.lr", 1e-5)),
        evaluates,
    )
    if left := [f"{section}.{key}" for section, keys in sections.items() for key in keys]:
        raise ValueError(f"the comparison has no {', '.join(left)}")
    return job


def make_step(job: Job, samples: Tensor, compiles: bool) -> Callable[[], Tensor]:
    """One optimizer step on whatever `samples` holds by then. It gives the loss."""
    with torch.device(job.device):
        model = Decoder(job.shape, job.seq_len, job.dtype)
    if compiles:
        model.compile_parts()
    parameters = [each for each in model.parameters() if each.requires_grad]
    groups = [
        {"params": [each for each in parameters if each.dim() > 1], "weight_decay": 0.1},
        {"params": [each for each in parameters if each.dim() == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, job.lr, betas=(0.9, 0.95), fused=True, capturable=job.graph)
    backends = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]

    def step() -> Tensor:
        total = torch.zeros((), device=job.device)
        for part in samples.split(job.microbatch):
            autocast = torch.autocast(job.device, torch.bfloat16, job.dtype == torch.bfloat16, cache_enabled=False)
            with autocast, sdpa_kernel(backends, set_priority=True), torch.set_grad_enabled(not job.evaluates):
                loss = model(part[:, :-1], part[:, 1:]) * (len(part) / job.batch)
            total += loss.detach()
            if not job.evaluates:
                loss.backward()
        if job.evaluates:
            return total
        if job.max_grad_norm > 0:
            torch.nn.utils.clip_grad_norm_(parameters, job.max_grad_norm, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return total

    return step


def captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        loss = step()

    def replay() -> Tensor:
        graph.replay()
        return loss

    return replay


def measure(name: str, job: Job, compiles: bool, distinct: int | None) -> None:
    launched = time.monotonic()
    on_gpu = job.device == "cuda"
    if job.graph:
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    torch.manual_seed(0)
    samples = torch.empty(job.batch, job.seq_len + 1, dtype=torch.int64, device=job.device)
    step = make_step(job, samples, compiles)

    def run(count: int) -> tuple[float, float]:
        """The seconds that the steps take, and the last loss. The host waits only at the end."""
        start = time.monotonic()
        for _ in range(count):
            samples.random_(distinct or job.shape.vocab)
            loss = step()
        last = loss.item()
        return time.monotonic() - start, last

    run(1)
    first = time.monotonic() - launched
    run(WARM_UP_STEPS - 1)
    if job.graph:
        step = captured(step)
    steps = max(LEAST_STEPS, int(LEAST_SECONDS * 2 / run(2)[0]))
    seconds, loss = run(steps)
    peak = torch.cuda.max_memory_allocated() if on_gpu else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        f"{name:12} {steps * job.batch * job.seq_len / seconds:11,.0f} tok/s   {peak / 2**30:5.1f} GiB   "
        f"first step ended at {first:4.1f} s, imports not counted   loss {loss:.3f}"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", help="names in benchmarks/workloads, by default all, and overrides")
    parser.add_argument("--eager", action="store_true", help="without torch.compile")
    parser.add_argument("--evaluate", action="store_true", help="only the loss, with no gradients")
    parser.add_argument("--distinct", type=int, metavar="COUNT", help=DISTINCT_HELP)
    args = parser.parse_intermixed_args()
    overrides = [word for word in args.words if "=" in word]
    names = [word for word in args.words if "=" not in word]
    status = 0
    for name in names or sorted(path.stem for path in (HERE / "workloads").glob("*.yaml")):
        try:
            job = read_job(HERE / "workloads" / f"{name}.yaml", overrides, args.evaluate)
        except (OSError, KeyError, ValueError, yaml.YAMLError) as error:
            print(f"{name}: {f'model needs {error}' if isinstance(error, KeyError) else error}", file=sys.stderr)
            status = 1
            continue
        # A process for each, so that none inherits another's memory or compiled code.
        arguments = (name, job, not args.eager, args.distinct)
        process = multiprocessing.get_context("spawn").Process(target=measure, args=arguments)
        process.start()
        process.join()
        status |= process.exitcode != 0
    return status


if __name__ == "__main__":
    sys.exit(main())

"""Time tinynet beside its peers, and print Markdown. The exit status is 1 if any contender failed.

train    a step of Adam through fit, with shuffling and batch gathering
predict  from a host array to a host array
int8     the quantized model's predict, against float32 and ONNX Runtime's int8
sweep    train, on random networks
"""

import argparse
import os
import shlex
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import tinynet as tn
from benchmarks import report
from benchmarks.contenders import lineup
from benchmarks.graphs.networks import GRAPHS
from benchmarks.race import Race, Row, Settings
from benchmarks.sweep import random_chain
from benchmarks.task import Workload, on_gpu
from benchmarks.worker import WorkerError
from benchmarks.workloads import WORKLOADS


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("mode", choices=["train", "predict", "int8", "sweep"])
    names = f"{', '.join(WORKLOADS)} (the default); to train, also {', '.join(graph.name for graph in GRAPHS)}"
    add("--workloads", nargs="+", metavar="NAME", help=f"{names}; in a sweep net0, net1 ...")
    add("--peers", nargs="+", metavar="NAME", help="column names, or none (default: all; in a sweep eager PyTorch)")
    add("--backend", default="auto", help="tinynet's; with vulkan the peers run on CUDA")
    add("--avx2", dest="backend", action="store_const", const="avx:avx2", help="limit tinynet and the peers to AVX2")
    add("--batch", nargs="+", type=positive, help="a table for each (default: the workload's; predicting 1 and 256)")
    add("--threads", type=positive, default=tn.get_threads(), help="for every contender (default: %(default)s)")
    add("--rounds", type=positive, default=5, help="default: %(default)s")
    add("--seconds", type=float, help="a round's length (default: 0.1; on a GPU 0.2)")
    add("--steps", type=positive, help="in an epoch (default: 3 to 64, by the workload's size)")
    add("--jobs", type=positive, help="peers that build at once (default: 1; on a GPU all cores)")
    add("--timeout", type=float, default=600, help="seconds until a build or round has failed (default: %(default)s)")
    add("--seed", help="of the sweep (default: the commit's hash)")
    add("--count", type=positive, default=50, help="networks in the sweep (default: %(default)s)")
    return parser


def chosen_workloads(args: argparse.Namespace) -> list[Workload]:
    known = WORKLOADS
    if args.mode == "train" and args.workloads:  # only by name, so that the default mean is over the chains
        known = known | {graph.name: graph for graph in GRAPHS}
    if args.mode == "sweep":
        git = ["git", "rev-parse", "--short=12", "HEAD"]
        args.seed = args.seed or subprocess.check_output(git, cwd=Path(__file__).parent, text=True).strip()
        known = {chain.name: chain for chain in (random_chain(args.seed, index) for index in range(args.count))}
    if unknown := set(args.workloads or ()) - set(known):
        raise ValueError(f"no workload {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    return [known[name] for name in args.workloads or known]


def main(argv: list[str]) -> int:
    parser = command_line()
    args = parser.parse_args(argv)
    gpu, training = on_gpu(args.backend), args.mode in ("train", "sweep")
    try:
        workloads, contenders = chosen_workloads(args), lineup(args.mode, gpu, args.peers)
    except (ValueError, subprocess.CalledProcessError) as error:
        parser.error(str(error))
    jobs = args.jobs or (min(os.cpu_count() or 1, 32) if gpu and len(contenders) > 1 and args.mode != "sweep" else 1)
    seconds = args.seconds or (0.2 if gpu else 0.1)
    settings = Settings(training, args.backend, args.threads, args.rounds, seconds, jobs, args.steps, args.timeout)
    baseline = "tinynet" if args.mode == "int8" else "torch" if gpu else None
    failed = False
    with closing(Race(settings, contenders)) as race:
        try:
            backend, peak = race.worker(0, "tinynet").call("survey", args.backend, not gpu and args.mode != "int8")
        except WorkerError as error:
            parser.error(str(error))
        print(f"`{parser.prog} {shlex.join(argv)}`\n\n{report.conditions(settings, contenders, backend, peak)}")
        for batch in args.batch or ([None] if training else [1, 256]):
            rows: list[Row] = []
            for row in race.run(workloads, batch):
                rows.append(row)
                failed |= any(entry.failure for entry in row.entries.values())
                times = ", ".join(f"{name} {report.cell(entry)}" for name, entry in row.entries.items())
                print(f"{row.workload.name}: {times}", file=sys.stderr)
            print(f"\nMicroseconds per {'step' if training else 'call'}{f' at batch {batch}' if batch else ''}:\n")
            print(report.tables(rows, contenders, peak, baseline), flush=True)
    if args.mode == "sweep":
        print(f"\nThe networks of seed {args.seed}:\n", *(f"- {w.name}: {w}" for w in workloads), sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

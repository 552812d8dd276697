"""Time tinynet beside its peers, and print Markdown. The exit status is 1 if any contender failed.

train    a step of Adam through fit, with shuffling and batch gathering
predict  from a host array to a host array
int8     the quantized model's predict, against float32 and ONNX Runtime's int8
sweep    train, on random networks
files    predict one sample with the model files that --workloads names, against ONNX Runtime and ncnn
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import tinynet as tn
from benchmarks import report
from benchmarks.contenders import Contender, lineup
from benchmarks.files.spec import ModelFile
from benchmarks.graphs.networks import GRAPHS
from benchmarks.medium_sweep import FAMILIES, random_medium_chain
from benchmarks.race import Race, Row, Settings
from benchmarks.sequence_sweep import random_sequence_network
from benchmarks.sweep import random_chain
from benchmarks.task import Workload, on_gpu
from benchmarks.worker import WorkerError
from benchmarks.workloads import GROUPS, SEQUENCES, WORKLOADS

SWEEPS: dict[str, tuple[Callable[[str, int], Workload], int]] = {  # with the default counts
    "small": (random_chain, 50),
    "medium": (random_medium_chain, len(FAMILIES)),
    "sequences": (random_sequence_network, 6),
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("mode", choices=["train", "predict", "int8", "sweep", "files"])
    names = "; ".join(f"{group}, or any of {', '.join(GROUPS[group])}" for group in ("small", "medium"))
    names += f"; all for both; to train, also {', '.join(graph.name for graph in GRAPHS)}"
    names += f", and sequences, or any of {', '.join(SEQUENCES)}"
    names += " (default: small); in a sweep net0, net1 ...; for files, NET.onnx or NET.param, or as in NET.onnx@3x64x64"
    add("--workloads", nargs="+", metavar="NAME", help=names)
    peers = "column names; fast (compiled channels-last PyTorch, and JAX); eager (PyTorch); or none"
    defaults = "every peer; in a sweep on a GPU fast, and in a small sweep on a CPU eager"
    add("--peers", nargs="+", metavar="NAME", help=f"{peers} (default: {defaults})")
    add("--mixed", action="store_true", help="add tinynet-mixed, and the peers in bfloat16, named PEER-mixed")
    add("--backend", default="auto", help="tinynet's; with vulkan the peers run on CUDA")
    add("--avx2", dest="backend", action="store_const", const="avx:avx2", help="limit tinynet and the peers to AVX2")
    add("--batch", nargs="+", type=positive, help="a table for each (default: the workload's; predicting 1 and 256)")
    add("--threads", type=positive, default=tn.get_threads(), help="for every contender (default: %(default)s)")
    add("--rounds", type=positive, default=5, help="default: %(default)s")
    add("--seconds", type=float, help="a round's length (default: 0.1; on a GPU 1)")
    add("--steps", type=positive, help="in an epoch (default: 3 to 64, by the workload's size)")
    add("--jobs", type=positive, help="peers that build at once (default: 1; on a GPU all cores)")
    add("--timeout", type=float, default=600, help="seconds until a build or round has failed (default: %(default)s)")
    add("--seed", help="of the sweep (default: the commit's hash)")
    add("--size", choices=SWEEPS, default="small", help="of the sweep's networks (default: %(default)s)")
    add(
        "--count", type=positive, help=f"networks in the sweep (default: 50 small, {len(FAMILIES)} medium, 6 sequences)"
    )
    add("--json", type=Path, metavar="FILE", help="keep every round's time there, rewritten after each workload")
    return parser


def chosen_workloads(args: argparse.Namespace) -> list[Workload]:
    if args.mode == "files":
        if not args.workloads:
            raise ValueError("name the model files with --workloads")
        return [ModelFile.parse(text) for text in args.workloads]
    known, groups = WORKLOADS, GROUPS
    if args.mode == "train":  # the graphs are in no group, so that the other groups' means are over the chains
        known = known | {graph.name: graph for graph in GRAPHS} | SEQUENCES
        groups = groups | {"sequences": list(SEQUENCES)}
    if args.mode == "sweep":
        git = ["git", "rev-parse", "--short=12", "HEAD"]
        args.seed = args.seed or subprocess.check_output(git, cwd=Path(__file__).parent, text=True).strip()
        draw, count = SWEEPS[args.size]
        known = {chain.name: chain for chain in (draw(args.seed, index) for index in range(args.count or count))}
        groups = {"all": list(known)}
    elif args.size != "small":
        raise ValueError(f"--size is for a sweep; to {args.mode} the named networks, use --workloads {args.size}")
    words = args.workloads or ["all" if args.mode == "sweep" else "small"]
    names = dict.fromkeys(name for word in words for name in groups.get(word, [word]))
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"no workload {', '.join(unknown)}; choose from {', '.join([*groups, *known])}")
    return [known[name] for name in names]


def chosen_contenders(args: argparse.Namespace) -> list[Contender]:
    gpu, peers = on_gpu(args.backend), args.peers
    if args.mode == "sweep" and not peers:  # compiling fifty networks one after another would take a CPU too long
        peers = ["fast"] if gpu else ["eager"] if args.size == "small" else None
    return lineup(args.mode, gpu, peers, args.mixed)


def main(argv: list[str]) -> int:
    parser = command_line()
    args = parser.parse_args(argv)
    gpu, training = on_gpu(args.backend), args.mode in ("train", "sweep")
    results: dict[str, Any] = {"command": f"{parser.prog} {shlex.join(argv)}", "rows": []}

    def save() -> None:
        if args.json:
            args.json.write_text(json.dumps(results, indent=1), encoding="utf-8")

    try:
        workloads, contenders = chosen_workloads(args), chosen_contenders(args)
        if args.json:
            args.json.open("a").close()  # a bad path fails now, and not after the builds
    except (ValueError, OSError, subprocess.CalledProcessError) as error:
        parser.error(str(error))
    has_peers = any(contender.framework != "tinynet" for contender in contenders)
    jobs = args.jobs or (min(os.cpu_count() or 1, 32) if gpu and has_peers else 1)
    seconds = args.seconds or (1.0 if gpu else 0.1)
    settings = Settings(training, args.backend, args.threads, args.rounds, seconds, jobs, args.steps, args.timeout)
    baseline = "tinynet" if args.mode == "int8" else "torch" if gpu else None
    failed = False
    with closing(Race(settings, contenders)) as race:
        try:
            backend, peak = race.worker(0, "tinynet").call("survey", args.backend, not gpu and args.mode != "int8")
        except WorkerError as error:
            parser.error(str(error))
        results["conditions"] = report.conditions(settings, contenders, backend, peak)
        print(f"`{results['command']}`\n\n{results['conditions']}", flush=True)
        for batch in args.batch or ([None] if training else [1] if args.mode == "files" else [1, 256]):
            rows: list[Row] = []
            for row in race.run(workloads, batch):
                rows.append(row)
                failed |= any(entry.failure for entry in row.entries.values())
                print(report.progress(row, contenders), file=sys.stderr)
                results["rows"].append(report.record(row))
                save()
            print(f"\nMicroseconds per {'step' if training else 'call'}{f' at batch {batch}' if batch else ''}:\n")
            print(report.tables(rows, contenders, peak, baseline), flush=True)
    if args.mode == "sweep":
        print(f"\nThe networks of seed {args.seed}:\n", *(f"- {w.name}: {w}" for w in workloads), sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""Measure cupyattn beside its peers. A row starts with the best peer's figure over ours: above 1, we lead."""

from __future__ import annotations

import argparse
import contextlib
import sys
from pathlib import Path

import torch

from benchmarks.harness import installed, timing
from benchmarks.harness.rehearsal import compiling_only, kernels_of
from benchmarks.harness.workload import OURS, Contenders, Workload
from benchmarks.report.report import Report, describe_machine, find_commit
from benchmarks.workloads.groups import GROUPS, Group
from benchmarks.workloads.ordinary import DRAWN, draw_calls


def parse(argv: list[str] | None) -> argparse.Namespace:
    names = list(dict.fromkeys(group.name for group in GROUPS))
    peers = sorted({name for group in GROUPS for row in group.rows for name in row.contenders()} - {OURS})
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"PEER is one of {', '.join(peers)}, in any case; flashinfer stands for all its modes. "
        "In place of GROUP, merge, compare, draw and publish work on JSON files; see their --help.",
    )
    add = parser.add_argument
    add("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(names)}; all by default")
    add("--rows", nargs="+", metavar="TEXT", default=[""], help="only rows whose name contains any TEXT")
    add("--peers", nargs="*", metavar="PEER", help="race these instead of those that can win")
    add("--add", nargs="+", metavar="PEER", default=[], help="race these too")
    add("--skip", nargs="+", metavar="PEER", default=[], help="do not race these")
    add("--seed", type=int, default=0, help="draws the calls of the group drawn; 0 by default")
    add("--quick", action="store_true", help="shorter heating and fewer rounds, so noisier")
    add("--json", type=Path, metavar="FILE", help="write the results here, after every row")
    add("--commit", help="to record with the results, where git cannot tell")
    add("--list", action="store_true", help="list the rows and their contenders, and run nothing")
    args = parser.parse_args(argv)
    DRAWN[:] = draw_calls(args.seed)
    if args.json and not args.json.parent.is_dir():
        parser.error(f"there is no folder {args.json.parent} for --json")
    if unknown := set(args.groups) - {*names, *(group.title for group in GROUPS)}:
        parser.error(f"no group is called {min(unknown)!r}; choose from {', '.join(names)}")
    for text in [*(args.peers or []), *args.add, *args.skip]:
        if not any(_is_named(peer, [text]) for peer in peers):
            parser.error(f"no peer is called {text!r}; choose from {', '.join(peers)}")
    if not any(chosen_rows(group, args) for group in GROUPS):
        parser.error(f"no row's name contains any of {args.rows}; --list shows the names")
    return args


def chosen_rows(group: Group, args: argparse.Namespace) -> list[Workload]:
    if args.groups and not {group.name, group.title} & set(args.groups):
        return []
    return [row for row in group.rows if any(text in row.name for text in args.rows)]


def chosen_contenders(group: Group, work: Workload, args: argparse.Namespace) -> Contenders:
    def wanted(name: str) -> bool:
        usual = name in (*group.peers, *group.beside) if args.peers is None else _is_named(name, args.peers)
        return name == OURS or ((usual or _is_named(name, args.add)) and not _is_named(name, args.skip))

    return {name: contender for name, contender in work.contenders().items() if wanted(name)}


def _is_named(peer: str, texts: list[str]) -> bool:
    family = "flashinfer" if peer.startswith("FlashInfer") else None
    return any(text.lower() in (peer.lower(), family) for text in texts)


def rehearse(args: argparse.Namespace) -> None:
    with compiling_only():
        for group in GROUPS:
            for work in chosen_rows(group, args):
                with kernels_of(group.arch), contextlib.suppress(Exception):  # its row will report it
                    work.rehearse(chosen_contenders(group, work, args))
    torch.cuda.empty_cache()


def run(args: argparse.Namespace) -> Report:
    method = timing.QUICK if args.quick else timing.FULL
    report = Report(args.json, describe_machine(), args.commit or find_commit(), method)
    torch.set_float32_matmul_precision("highest")  # no TF32
    rehearse(args)
    print(f"== compiled, at {report.seconds:.0f} s", flush=True)
    for group in GROUPS:
        rows = chosen_rows(group, args)
        for work in rows:
            with kernels_of(group.arch):
                try:
                    results, notes = work.measure(chosen_contenders(group, work, args), method)
                except Exception as error:
                    results, notes = {OURS: timing.describe(error)}, {}
            report.add(group, work, results, notes)
            torch.cuda.synchronize()  # raises after a fault on the GPU, which no later row could survive
            torch.cuda.empty_cache()
        if rows:
            report.close(group)
    return report


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    for line in installed.absences():
        print(line, file=sys.stderr)
    if args.list:
        for group in GROUPS:
            for work in chosen_rows(group, args):
                print(group.name, work.name, " ".join(chosen_contenders(group, work, args)), sep=" | ")
    elif not torch.cuda.is_available():
        sys.exit(f"No GPU found by torch {torch.__version__}. The benchmark needs one, and torch with CUDA.")
    elif run(args).ours_failed:
        sys.exit("cupyattn failed on some rows.")

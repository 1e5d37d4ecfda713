"""`python -m benchmarks` measures. Its commands, which work on the results, need neither a GPU nor torch."""

from __future__ import annotations

import argparse
import importlib.util
import sys
from pathlib import Path

from benchmarks.report import page, records

ROOT = Path(__file__).parents[1]
PUBLISHED = ROOT / "docs/results.json"
PAGES = [ROOT / "docs/performance.md", ROOT / "docs" / page.ROWS_PAGE, ROOT / "README.md"]


def merge(args: argparse.Namespace) -> None:
    """Join the files of several runs. The last figure of a row counts, and a group keeps only one card's."""
    records.save(records.merge([records.load(path) for path in args.files]), args.json)


def compare(args: argparse.Namespace) -> None:
    """List the rows that got slower, and exit with status 1 if there are any."""
    old, new = records.load(args.old), records.load(args.new)
    pairs = records.common_rows(old, new)
    if not pairs:
        raise ValueError(f"{args.old} and {args.new} have no row in common.")
    if not all(pair.same_card for pair in pairs):
        print("Where the cards differ, rows are judged by their ratios to the peers.")
    slower = records.slower_rows(pairs, args.percent / 100)
    print(*slower, f"{len(slower)} of {len(pairs)} common rows lost over {args.percent:g}%.", sep="\n")
    if slower:
        sys.exit(1)


def draw(args: argparse.Namespace) -> None:
    """Rewrite the marked parts of the pages, and draw the plots in the folder `plots` beside the first."""
    _draw(records.load(args.file), [args.page] if args.page else PAGES)


def publish(args: argparse.Namespace) -> None:
    """Merge the files into docs/results.json, and draw the performance pages and the README from that."""
    record = records.merge([records.load(path) for path in (PUBLISHED, *args.files)])
    _draw(record, PAGES)
    records.save(record, PUBLISHED)
    print(PUBLISHED)


def _draw(record: records.Json, pages: list[Path]) -> None:
    _require("matplotlib", "Drawing needs matplotlib: pip install matplotlib")
    from benchmarks.report import plots

    texts = {path: page.rewrite(path.read_text(encoding="utf-8"), record) for path in pages}
    print(*plots.draw(record, pages[0].parent / "plots"), *pages, sep="\n")
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8")


COMMANDS = {command.__name__: command for command in (merge, compare, draw, publish)}


def parse_command(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parsers = parser.add_subparsers()
    add = {name: parsers.add_parser(name, description=c.__doc__).add_argument for name, c in COMMANDS.items()}
    add["merge"]("files", nargs="+", type=Path, metavar="FILE")
    add["merge"]("--json", required=True, type=Path, metavar="FILE", help="write the result here")
    add["compare"]("old", type=Path)
    add["compare"]("new", type=Path)
    add["compare"]("--percent", type=float, default=3, help="smaller losses are noise; 3 by default")
    add["draw"]("file", type=Path)
    add["draw"]("--page", type=Path, help="only this one; by default the performance pages and the README")
    add["publish"]("files", nargs="*", type=Path, metavar="FILE")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] in COMMANDS:
        try:
            COMMANDS[argv[0]](parse_command(argv))
        except (OSError, ValueError) as error:
            sys.exit(str(error))
    else:
        _require("torch", "The benchmark needs torch, with CUDA: pip install torch")
        from . import run

        run.main(argv)


def _require(module: str, advice: str) -> None:
    if not importlib.util.find_spec(module):
        sys.exit(advice)


if __name__ == "__main__":
    main()

"""Lists what a user types in a shell: commands, flags, the benchmarks' names, extras and variables."""

from __future__ import annotations

import argparse
import configparser
import importlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

_ROOT = Path(__file__).parents[2]
# Those that the manual names. The benchmarks choose their parser by the first word.
_WITH_FLAGS = (
    "benchmarks.__main__",
    "benchmarks.__main__ compare",
    "benchmarks.llama",
    "examples.llama",
    "tools.sanitize",
)
_WITHOUT_FLAGS = ("cupyattn.__main__", "tools.scaling")


class _Parsing(BaseException):
    """Stops a command before it does anything, and carries its parser."""


def _parser(command: str) -> argparse.ArgumentParser:
    def stop(parser: argparse.ArgumentParser, *args: object) -> None:
        raise _Parsing(parser)

    module, *words = command.split()
    main = importlib.import_module(module).main
    with mock.patch.object(argparse.ArgumentParser, "parse_args", stop):
        try:
            with mock.patch.object(sys, "argv", [module, *words]):
                main()
        except _Parsing as stopped:
            return stopped.args[0]
    raise LookupError(f"{command} parses no arguments.")


def _arguments(command: str, parser: argparse.ArgumentParser) -> Iterator[str]:
    positional = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from _arguments(f"{command} {name}", subparser)
        elif argparse.SUPPRESS not in (action.help, action.default):
            for name in action.option_strings or [f"argument {positional.index(action) + 1}"]:
                count = "1" if action.nargs is None else action.nargs
                required = action.required and count != "*"  # on which Python's versions differ
                yield f"{command} {name}: takes {count}{', required' * required}"
                yield from (f"{command} {name}: may be {choice}" for choice in action.choices or ())


def _benchmarks() -> Iterator[str]:
    """`compare` pairs the rows of two files by these names."""
    for group in importlib.import_module("benchmarks.run").GROUPS:
        for row in group.rows:
            yield f"row {group.title} / {row.name}"
            yield from (f"peer {name}" for name in row.contenders())


def _in_files() -> Iterator[str]:
    for path in _ROOT.glob("examples/*.py"):
        yield f"script examples/{path.name}"
    for module in {command.split()[0] for command in (*_WITH_FLAGS, *_WITHOUT_FLAGS)}:
        if '__name__ == "__main__"' in (_ROOT / f"{module.replace('.', '/')}.py").read_text(encoding="utf-8"):
            yield f"module {module}"
    for folder in ("cupyattn", "tests"):
        for path in (_ROOT / folder).rglob("*.py"):
            names = re.findall(r'environ\.get\("(CUPY\w+)', path.read_text(encoding="utf-8"))
            yield from (f"variable {name}, read in {folder}" for name in names)
    for targets in re.findall(r"^(\w[\w -]*):", (_ROOT / "Makefile").read_text(encoding="utf-8"), re.M):
        yield from (f"make {target}" for target in targets.split())
    setup = configparser.ConfigParser()
    setup.read(_ROOT / "setup.cfg", encoding="utf-8")
    yield from (f"extra {name}" for name in setup["options.extras_require"])


def describe() -> set[str]:
    """One line for each thing that a later version must keep."""
    lines = {*_benchmarks(), *_in_files()}
    for command in _WITH_FLAGS:
        lines.update(_arguments(command.split()[0].removesuffix(".__main__"), _parser(command)))
    return lines


def write(folder: Path) -> None:
    (folder / "commands.txt").write_text("".join(f"{x}\n" for x in sorted(describe())), encoding="utf-8")

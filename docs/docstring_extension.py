"""A Griffe extension, which prepares numpydoc docstrings for mkdocstrings."""

import re
from typing import Any

import griffe

SEE_ALSO = re.compile(r"(?<=See Also\n--------\n)(?:.+\n?)+")
ENTRY = re.compile(r"^([*\w]+(?:, [*\w]+)*)(?: : (.+))?$", re.MULTILINE)  # "k, v : array, shape (L, D)"
NO_BREAK = "\N{NO-BREAK SPACE}"


class Numpydoc(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            text = ENTRY.sub(_as_written, SEE_ALSO.sub(_linked, obj.docstring.value))
            obj.docstring.value = text.replace(", shape (", f", shape{NO_BREAK}(")  # results with no name


def _linked(section: re.Match[str]) -> str:
    return re.sub(r"^([\w.]+) : ", r"- [`\1`][cupyattn.\1]: ", section[0], flags=re.MULTILINE)


def _as_written(entry: re.Match[str]) -> str:
    """No-break spaces stop Griffe from taking an entry apart.

    It would repeat the entry for each name, with the first one's default. It would also read the type as
    Python, and print "shape (H,)" as "shape(H)".
    """
    names = entry[1].replace(" ", NO_BREAK)
    if not entry[2]:
        return names
    prose = re.sub(r"[`{}]", "", entry[2])
    return f"{names} : {re.sub(r' (?!optional$)', NO_BREAK, prose, count=1)}"

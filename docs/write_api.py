"""Writes api.md from the numpydoc docstrings. It imports torch and transformers."""

import inspect
import operator
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import cupyattn as ca

PAGE = Path(__file__).with_name("api.md")
HEAD = """<!-- Written by `python docs/write_api.py`. Edit the docstrings, not this page. -->

# API reference

The examples assume `import numpy as np` and `import cupyattn as ca`. An "array" is a CuPy or NumPy array,
or a torch tensor."""
GROUPS = {
    "Attention functions": "attention varlen_attention paged_attention token_attention sparse_attention",
    "Sparsity": "SparseIndex SparseIndex.to_mask vertical_slash_index lines_to_index block_mask_to_index",
    "Caches and states": "append_kv merge_state merge_states",
    "Other layers": "rotary rotary_table swiglu geglu rms_norm",
    "Gradients, torch, graphs and checks": "vjp from_torch to_torch capture checked",
    "Several GPUs": " ".join(f"distributed.{name}" for name in ca.distributed.__all__),
    "Other libraries": "compat.install compat.transformers.register",
}


def describe(name: str) -> Iterator[str]:
    """The paragraphs for one name."""
    member = operator.attrgetter(name)(ca)
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(member).parameters.values()]
    call = f"ca.{name}{inspect.Signature(parameters)}"
    yield f"### {name}"
    yield f"```text\n{textwrap.fill(call, 90, subsequent_indent='    ')}\n```"

    summary, *sections = re.split(r"\n\n(.+)\n-+\n", inspect.cleandoc(member.__doc__))
    yield summary
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        yield f"**{title}**"
        if title == "Examples":
            yield f"```pycon\n{body}\n```"
        elif title == "Notes":
            yield body
        else:
            yield "\n".join(entry(text, link=title == "See Also") for text in re.split(r"\n(?! )", body))


def entry(text: str, link: bool) -> str:
    """From "names : type", and the indented lines below it."""
    first, *description = text.split("\n")
    names, _, kind = first.partition(" : ")
    if link:
        return f"- [`{names}`](#{names}): {kind}"
    head = f"`{names}`: {kind}" if kind else names if "`" in names else f"`{names}`"
    return "\n".join([f"- {head}{'<br>' * bool(description)}", *description])


def page() -> str:
    paragraphs = [HEAD]
    for title, names in GROUPS.items():
        paragraphs += [f"## {title}", *(text for name in names.split() for text in describe(name))]
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

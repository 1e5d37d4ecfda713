"""What `importlib.metadata` says of an installed stand-in."""

from __future__ import annotations

import importlib.metadata
from pathlib import Path
from typing import Any


class StandIn(importlib.metadata.Distribution):
    def __init__(self, name: str, version: str, module: str) -> None:
        summary = "Summary: A stand-in from cupyattn"
        self.texts = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{summary}\n",
            "top_level.txt": module,
        }

    def read_text(self, filename: str) -> str | None:
        return self.texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path

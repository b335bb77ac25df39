"""JSON files that are the same on every system."""

import json
from collections.abc import Mapping
from pathlib import Path


def write_json(path: Path, content: Mapping[str, object]) -> None:
    path.write_bytes(json.dumps(content, indent=2).encode() + b"\n")

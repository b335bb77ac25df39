"""Reads the JSON files that options name."""

import json
from pathlib import Path
from typing import Any

from ggmlc.support.errors import GgmlcError, quoted

MAX_SIZE = 4_000_000  # bytes


def read_json(path: Path) -> Any:
    with path.open("rb") as file:
        data = file.read(MAX_SIZE + 1)
    if len(data) > MAX_SIZE:
        raise GgmlcError(f"{quoted(path.name)} has over {MAX_SIZE:,} bytes, which is the limit.", "Shorten it.")
    try:
        if isinstance(value := json.loads(data), dict | list):
            return value
        reason = "it holds no object or list"
    except UnicodeDecodeError:
        raise GgmlcError(f"{quoted(path.name)} is not UTF-8 text.", "Save it as UTF-8.") from None
    except ValueError as error:
        reason = str(error)
    except RecursionError:
        reason = "it is nested too deeply"
    raise GgmlcError(f"{quoted(path.name)} cannot be read as JSON: {reason}.", "Correct the file.")

"""Caches of compiled models. They are kept outside the artefact, which may be read-only."""

from pathlib import Path

import msgspec
import platformdirs
from xxhash import xxh3_128_hexdigest

from ggmlc.artifact.folder import Artifact


def user_cache() -> Path:
    return platformdirs.user_cache_path("ggmlc", appauthor=False, opinion=False)


def weightless_cache(artifact: Artifact) -> dict[str, str]:
    """OpenVINO would load an old blob over changed weights without complaint, so each set of files has a folder."""
    key = xxh3_128_hexdigest(msgspec.json.encode(artifact.manifest.files))
    return {"CACHE_DIR": str(user_cache() / "gpu" / key), "CACHE_MODE": "OPTIMIZE_SIZE"}

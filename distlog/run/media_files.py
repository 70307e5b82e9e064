"""Where media files go."""

import hashlib
import itertools
import re
from pathlib import Path

_LONGEST_NAME = 120  # bytes; file systems allow 255 for a name, and W&B adds to it


def safe_name(key: str) -> str:
    """The key as a relative path. One that needs changing gets a hash, so that no two meet.

    >>> safe_name("val/样本"), safe_name("../x")
    ('val/样本', 'x-d6b96a97')
    """
    parts = key.split("/")
    if len(key.encode()) <= _LONGEST_NAME and all(re.fullmatch(r"\w[\w.-]*", p) for p in parts):
        return key
    readable = re.sub(r"[^\w-]+", "_", key).strip("_-").encode()[:80].decode(errors="ignore")
    return f"{readable or 'key'}-{hashlib.sha256(key.encode()).hexdigest()[:8]}"


def write_new(directory: Path, key: str, step: int, suffix: str, data: bytes) -> Path:
    """Write under a name that no earlier item has."""
    folder = directory / "media" / safe_name(key)
    folder.mkdir(parents=True, exist_ok=True)
    for copy in itertools.count():
        path = folder / (f"{step:08d}-{copy}.{suffix}" if copy else f"{step:08d}.{suffix}")
        try:
            with path.open("xb") as file:
                file.write(data)
        except FileExistsError:
            continue
        except OSError:
            path.unlink(missing_ok=True)
            raise
        break
    return path

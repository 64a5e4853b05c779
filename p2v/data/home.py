"""Where downloads and prepared data live."""

import os
import sys
from pathlib import Path


def data_home() -> Path:
    if chosen := os.environ.get("P2V_DATA"):
        return Path(chosen).expanduser()
    caches = {"win32": os.environ.get("LOCALAPPDATA"), "darwin": "~/Library/Caches"}
    return Path(caches.get(sys.platform, os.environ.get("XDG_CACHE_HOME")) or "~/.cache").expanduser() / "p2v"

"""The benchmarks and released models that p2v knows by name. The facts are in catalog.toml."""

import functools
from pathlib import Path
from typing import Any

import tomli

from p2v.data.home import data_home
from p2v.data.schema import Schema
from p2v.errors import P2VError, nearest


@functools.cache
def content() -> dict[str, Any]:
    return tomli.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


def entries() -> dict[str, Any]:
    return content()["data"] | content()["models"]


def expand(name: str) -> list[str]:
    """The entry of that name, or its family: `scanobjectnn` stands for all three variants."""
    found = [name] if name in entries() else [known for known in content()["data"] if known.startswith(f"{name}-")]
    if not found:
        raise P2VError(f"Nothing is called {name}. The nearest is {nearest(name, entries())}; see: p2v data list")
    return found


def labels(name: str) -> dict[str, Any]:
    return content()["labels"][content()["data"][name]["labels"]]


def schema(name: str) -> Schema:
    class_parts = labels(name).get("class_parts", [])
    return Schema(labels(name)["classes"], [part for own in class_parts for part in own], class_parts, "y")


def fold_name(way: int, shot: int, fold: int) -> str:
    return f"{way}way_{shot}shot_{fold}"


def download_folder(name: str) -> Path:
    return data_home() / "downloads" / name


def model_path(name: str) -> Path:
    return download_folder(name) / entries()[name]["files"][0]["name"]

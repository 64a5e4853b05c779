"""Where stores lie. `stores/` has those that `data preprocess` declared, and `cache/` those made along the way."""

import os
from contextlib import suppress
from pathlib import Path

from p2v.data.benchmarks import catalog
from p2v.data.files.options import FileOptions
from p2v.data.home import data_home
from p2v.data.store import UNNAMED, Provenance
from p2v.errors import P2VError
from p2v.files import digest

_KEPT = f"{UNNAMED}kept-"


def declared_path(name: str) -> Path:
    return data_home() / "stores" / f"{name}.h5"


def unnamed_path(folder: str, source: str, variant: object) -> Path:
    return data_home() / folder / f"{UNNAMED}{digest(source)}-{digest(variant)}.h5"


def _readable(paths: list[Path]) -> dict[Path, Provenance]:
    found = {}
    for path in sorted(paths):
        with suppress(P2VError):
            found[path] = Provenance.of(path)
    return found


def declared() -> dict[Path, Provenance]:
    """The latest first."""
    found = _readable(list((data_home() / "stores").glob("*.h5")))
    return dict(sorted(found.items(), key=lambda item: -item[1].declared_at))


def stores_of(source: str) -> dict[Path, Provenance]:
    """The declared ones first."""
    cached = _readable(list((data_home() / "cache").glob(f"{UNNAMED}{digest(source)}-*.h5")))
    return {path: provenance for path, provenance in (declared() | cached).items() if provenance.source == source}


def standing_for(name: str) -> str | None:
    """The store that a name means: its own, or another release of the same shapes."""
    candidates = [name, *catalog.entries().get(name, {}).get("substitutes", [])]
    return next((known for known in candidates if "/" not in known and os.path.isfile(declared_path(known))), None)


def declared_options(path: Path, known: list[Provenance]) -> FileOptions:
    """What `data preprocess` was last told about the closest source that holds this path."""
    place = Path(os.path.realpath(path))
    around = [provenance for provenance in known if place.is_relative_to(provenance.source)]
    closest = max(around, key=lambda provenance: len(provenance.source), default=None)
    return FileOptions(**closest.options) if closest else FileOptions()


def install(built: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    _keep_if_needed(target, Provenance.of(built).fingerprint)
    built.replace(target)


def retire(path: Path, successor: str) -> None:
    """Remove a store that the one with this fingerprint stands in for."""
    _keep_if_needed(path, successor)
    path.unlink(missing_ok=True)


def _keep_if_needed(path: Path, successor: str) -> None:
    """An outdated store stays in the cache while a run holds it. Runs of format version 1 could hold none."""
    for old in _readable([path]).values():
        if old.is_version_1 or (old.fingerprint != successor and _is_held(old.fingerprint)):
            _kept_path(old.fingerprint).parent.mkdir(exist_ok=True)
            path.replace(_kept_path(old.fingerprint))


def hold(fingerprint: str, run: Path) -> None:
    """Keep this data, whatever becomes of its source, until the run releases it or is deleted."""
    _hold_path(fingerprint, run).parent.mkdir(parents=True, exist_ok=True)
    _hold_path(fingerprint, run).write_bytes(os.fsencode(os.path.realpath(run)))


def release(fingerprint: str, run: Path) -> None:
    _hold_path(fingerprint, run).unlink(missing_ok=True)
    if not _is_held(fingerprint):
        for path, provenance in _readable([_kept_path(fingerprint)]).items():
            if not provenance.is_version_1:
                path.unlink()


def with_fingerprint(fingerprint: str) -> Path | None:
    everything = declared() | _readable(list((data_home() / "cache").glob("*.h5")))
    return next((path for path, provenance in everything.items() if provenance.fingerprint == fingerprint), None)


def _kept_path(fingerprint: str) -> Path:
    return data_home() / "cache" / f"{_KEPT}{fingerprint}.h5"


def _hold_path(fingerprint: str, run: Path) -> Path:
    return data_home() / "cache" / f"{fingerprint}-{digest(os.path.realpath(run))}.hold"


def _is_held(fingerprint: str) -> bool:
    holds = (data_home() / "cache").glob(f"{fingerprint}-*.hold")
    return any(Path(os.fsdecode(path.read_bytes())).exists() for path in holds)

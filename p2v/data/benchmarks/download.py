"""Fetching catalog entries: mirrors in order, resumed, verified, and never a web page in place of data."""

import hashlib
import http.client
import os
import re
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import h5py

from p2v import __version__
from p2v.data.benchmarks import catalog
from p2v.data.files import archives
from p2v.data.home import data_home
from p2v.errors import P2VError, first_line, require
from p2v.files import digest, locked
from p2v.progress import notice, track

HUB = "https://huggingface.co"
ATTEMPTS = 4  # in a row without progress, per mirror
PAUSE_SECONDS = 1.0
MAX_PAUSE_SECONDS = 330  # Hugging Face counts requests in windows of five minutes
TIMEOUT_SECONDS = 30


class _Retry(P2VError):
    def __init__(self, reason: str, seconds: float = 0) -> None:
        super().__init__(reason)
        self.seconds = seconds


def terms_marker(terms: str) -> Path:
    return data_home() / "accepted-terms" / terms


def fetch(name: str) -> Path:
    """The folder with all of an entry's files."""
    entry, folder = catalog.entries()[name], catalog.download_folder(name)
    with locked(folder / ".lock", f"Waiting for another p2v that is downloading {name}.", wait=True):
        for file in entry["files"]:
            target = folder / file["name"]
            if not target.exists() and (failures := _from_any_mirror(file, target)):
                then = (
                    "pass its path as the model."
                    if name in catalog.content()["models"]
                    else "run:\n  p2v data preprocess PATH"
                )
                raise P2VError(
                    "\n".join([f"{name} could not be downloaded.", *failures, f"{entry['manual']}, then {then}"])
                )
    return folder


def _from_any_mirror(file: dict[str, Any], target: Path) -> list[str]:
    """What went wrong at each mirror, if all failed."""
    target.parent.mkdir(parents=True, exist_ok=True)
    failures = []
    for entry in file["mirrors"]:
        mirror = {**file, **({"url": entry} if isinstance(entry, str) else entry)}
        url = mirror["url"].replace(HUB, os.environ.get("HF_ENDPOINT", HUB).rstrip("/"), 1)
        part = target.with_name(f".{target.name}.{digest(mirror['url'])[:8]}.part")  # mirrors may differ
        try:
            if urlsplit(url).hostname == "drive.google.com":
                _from_drive(url, part)
            else:
                gated = mirror.get("gated") and mirror["url"].startswith(f"{HUB}/")
                _with_retries(url, part, target.name, os.environ.get("HF_TOKEN") if gated else None)
            _verify(part, mirror, target.suffix)
        except P2VError as error:
            failures.append(f"  {urlsplit(url).netloc}: {error}")
            if entry is not file["mirrors"][-1]:
                notice(f"{failures[-1].strip()}. Trying the next mirror.")
            continue
        part.replace(target)
        for other in target.parent.glob(f".{target.name}.*.part"):
            other.unlink()
        return []
    return failures


def _with_retries(url: str, part: Path, title: str, token: str | None) -> None:
    failures, most = 0, 0
    while True:
        try:
            return _transfer(url, part, title, token)
        except _Retry as error:
            size = part.stat().st_size if part.exists() else 0
            failures, most = (0, size) if size > most else (failures + 1, most)
            if failures == ATTEMPTS:
                raise
            if error.seconds > MAX_PAUSE_SECONDS:
                raise P2VError(f"{error}, and it asks to wait {error.seconds:,.0f} s") from None
            if error.seconds > 5:
                notice(f"{urlsplit(url).netloc} asks to wait {error.seconds:.0f} s.")
            time.sleep(error.seconds or PAUSE_SECONDS * failures)


class _Redirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, request: urllib.request.Request, *response: Any) -> Any:
        following = super().redirect_request(request, *response)
        assert following is not None
        old, new = urlsplit(request.full_url), urlsplit(following.full_url)
        if new.scheme not in (old.scheme, "https"):
            raise P2VError("it redirects to an unencrypted address")
        if (old.scheme, old.netloc) != (new.scheme, new.netloc):
            following.remove_header("Authorization")
        return following


def _transfer(url: str, part: Path, title: str, token: str | None) -> None:
    have = part.stat().st_size if part.exists() else 0
    headers = {"Accept-Encoding": "identity", "User-Agent": f"p2v/{__version__}"}
    headers |= {"Range": f"bytes={have}-"} if have else {}
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    try:
        response = urllib.request.build_opener(_Redirects).open(
            urllib.request.Request(url, None, headers), timeout=TIMEOUT_SECONDS
        )
    except urllib.error.HTTPError as error:
        error.close()
        if error.code == 416 and have:
            return  # there is no more; verifying tells whether it is right
        reason = f"HTTP {error.code} {error.reason}"
        if error.code == 429 or error.code >= 500:
            raise _Retry(reason, _asked_wait(error)) from None
        raise P2VError(reason) from None
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        passing = isinstance(cause, ConnectionResetError | TimeoutError)
        raise (_Retry if passing else P2VError)(str(cause)) from None
    with response:
        if response.headers.get_content_type() == "text/html":
            raise P2VError("it sent a web page (a sign-in or quota notice?) in place of the file")
        if response.status != 206:
            have = 0  # the server ignored the range
        elif not response.headers.get("Content-Range", "").startswith(f"bytes {have}-"):
            part.unlink(missing_ok=True)
            raise _Retry("it sent another part of the file")
        total = None if response.length is None else have + response.length
        with part.open("ab" if have else "wb") as file, track(title, total, "bytes", have) as advance:
            while block := _read(response):
                have += file.write(block)
                advance(len(block), "")
        if total is not None and have < total:
            raise _Retry("the connection was cut")


def _asked_wait(error: urllib.error.HTTPError) -> int:
    """In seconds. Hugging Face says it as in `RateLimit: "resolvers";r=0;t=55`."""
    if (wait := error.headers.get("Retry-After", "")).isdecimal():
        return int(wait)
    reset = re.search(r"\bt=(\d+)", error.headers.get("RateLimit", ""))
    return int(reset[1]) if reset and error.code == 429 else 0


def _read(response: http.client.HTTPResponse) -> bytes:
    # Apart from writing, so that a full disk is not taken for a bad mirror.
    try:
        return response.read1(1 << 20)
    except (OSError, http.client.HTTPException) as error:
        raise _Retry(f"the connection was cut ({first_line(error)})") from None


def _from_drive(url: str, part: Path) -> None:
    gdown = require("gdown", "drive", "Google Drive")
    try:
        download = gdown.download_folder if "/folders/" in url else gdown.download
        download(url=url, output=str(part), resume=True, timeout=TIMEOUT_SECONDS, retries=ATTEMPTS)
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise P2VError(" ".join(str(error).split()) or repr(error)) from None  # the reason follows its first line
    if not part.exists():
        raise P2VError("it sent nothing; its daily quota may be used up")


def _verify(part: Path, mirror: dict[str, Any], suffix: str) -> None:
    if part.is_dir():
        return
    try:
        with part.open("rb") as file:
            if file.read(256).lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
                raise P2VError("it sent a web page (a sign-in or quota notice?) in place of the file")
        if algorithm := next((name for name in ("sha256", "md5") if name in mirror), None):
            if _hash(part, algorithm) != mirror[algorithm]:
                raise P2VError(f"its {algorithm} is not the published one")
        elif suffix == ".h5":
            _check_hdf5(part)
        elif suffix in (*archives.SUFFIXES, ".ckpt"):
            archives.check_whole(part)
    except P2VError:
        part.unlink()
        raise


def _hash(path: Path, algorithm: str) -> str:
    hashed = hashlib.new(algorithm, usedforsecurity=False)
    with path.open("rb") as file, track("Verifying", path.stat().st_size, "bytes") as advance:
        while block := file.read(1 << 22):
            hashed.update(block)
            advance(len(block), "")
    return hashed.hexdigest()


def _check_hdf5(path: Path) -> None:
    try:
        h5py.File(path, locking=False).close()
    except OSError:
        raise P2VError("the file is cut short or is not HDF5") from None

"""PCD, E57 and LAS, through pypcd4, pye57 and laspy."""

import dataclasses
import functools
import io
import logging
import re
from pathlib import Path
from typing import Any

import numpy as np

from p2v.data.files.content import CUT_SHORT, Content, from_columns, plain_name
from p2v.data.files.meshes import as_text
from p2v.data.files.options import FileOptions, check_limit
from p2v.errors import P2VError, require

logging.getLogger("laspy").setLevel(logging.CRITICAL)

LAS_NOISE_CLASSES = (7, 18)
LAS_CHUNK = 1 << 20  # points; memory then follows what a file holds, not what it claims
_GEOGRAPHIC_MODEL = (1024, 2)  # the GeoTIFF key and value
_PROJECTION, _LINEAR_UNITS, _VERTICAL_UNITS = 3072, 3076, 4099


def read_pcd(path: Path, options: FileOptions) -> Content:
    pypcd4, data = require("pypcd4", "formats", "Reading .pcd files"), path.read_bytes()
    if not (end := re.search(rb"(?m)^DATA +(\w+)[ \t\r]*\n", data[: 1 << 16])):
        raise P2VError("lacks the PCD header")
    lines = (line.split() for line in as_text(data[: end.end()]).split("\n"))
    header = {words[0].upper(): words[1:] for words in lines if words and not words[0].startswith("#")}
    count = int(header["POINTS"][0]) if "POINTS" in header else int(header["WIDTH"][0]) * int(header["HEIGHT"][0])
    check_limit(count)
    body, kind = data[end.end() :], end[1].decode()
    if not count:
        raise P2VError("has no points")
    if count > len(body) * (100 if kind == "binary_compressed" else 1):
        raise P2VError(CUT_SHORT)
    if kind == "ascii":  # the library takes a trailing space for a column
        body = "\n".join(" ".join(line.split()) for line in as_text(body).split("\n")).encode()
    try:
        table = pypcd4.PointCloud.from_fileobj(io.BytesIO(_strict_header(header, count, kind) + body)).pc_data
    except ValueError:
        if kind == "ascii":
            raise
        raise P2VError(CUT_SHORT) from None
    if table.size < count:
        raise P2VError(CUT_SHORT)
    return from_columns({name: table[name] for name in table.dtype.names if not name.startswith("#")})


def _strict_header(header: dict[str, list[str]], count: int, kind: str) -> bytes:
    """As the library insists on it: the current version, every line, and no field of zero values."""
    header.setdefault("COUNT", ["1"] * len(header["FIELDS"]))
    keys = ("FIELDS", "SIZE", "TYPE", "COUNT")
    fields = [field for field in zip(*(header[key] for key in keys)) if field[3] != "0"]
    lines = ["VERSION 0.7", *(" ".join(line) for line in zip(keys, *fields))]
    lines += [f"WIDTH {count}", "HEIGHT 1", "VIEWPOINT 0 0 0 1 0 0 0", f"POINTS {count}", f"DATA {kind}", ""]
    return "\n".join(lines).encode()


def read_e57(path: Path, options: FileOptions) -> Content:
    """All of its scans, each placed by its pose."""
    with require("pye57", "cad", "Reading .e57 files").E57(str(path)) as file:
        numbers = range(file.scan_count)
        check_limit(sum(file.get_header(number).point_count for number in numbers))
        scans = [file.read_scan(number, intensity=True, colors=True, ignore_missing_fields=True) for number in numbers]
    if not scans:
        raise P2VError("has no points")
    shared = [name for name in scans[0] if all(name in scan for scan in scans)]
    columns = {
        re.sub("^cartesian|^color", "", name).lower(): np.concatenate([scan[name] for scan in scans]) for name in shared
    }
    return dataclasses.replace(from_columns(columns), metres=1.0)


def read_las(path: Path, options: FileOptions) -> Content:
    laspy = require("laspy", "formats", "Reading .las and .laz files")
    with laspy.open(path) as file:
        header = file.header
        check_limit(header.point_count)
        try:
            chunks = [chunk.array for chunk in file.chunk_iterator(LAS_CHUNK)]
        except (RuntimeError, ValueError, laspy.LaspyException):
            raise P2VError(CUT_SHORT) from None
    if sum(map(len, chunks)) < header.point_count:
        raise P2VError(CUT_SHORT)
    if not chunks:
        raise P2VError("has no points")
    scan = laspy.ScaleAwarePointRecord(np.concatenate(chunks), header.point_format, header.scales, header.offsets)
    columns: dict[str, Any] = {name: np.asarray(scan[name]) for name in header.point_format.extra_dimension_names}
    for name in header.point_format.standard_dimension_names:
        asked = plain_name(name) in map(plain_name, (options.labels or "", *options.inputs))
        if asked or name in ("intensity", "red", "green", "blue"):
            columns[name] = np.asarray(scan[name])
    columns.setdefault("classification", None)  # every LAS file has it, so it is the label only on request
    invalid = {"withheld": np.asarray(scan.withheld, bool), "noise": np.isin(scan.classification, LAS_NOISE_CLASSES)}
    in_degrees, across, upward = _coordinate_system(header)
    height_scale = upward / across if across and upward else 1.0
    points = np.stack([scan.x, scan.y, scan.z], 1)
    return Content(points, columns, invalid=invalid, in_degrees=in_degrees, height_scale=height_scale, metres=across)


def _coordinate_system(header: Any) -> tuple[bool, float | None, float | None]:
    """Whether x and y are degrees, and the metres in a unit of x and of z, where stated. Degrees become metres."""
    records = [*header.vlrs, *(header.evlrs or [])]
    if described := next((record.string for record in records if getattr(record, "string", "")), None):
        return _from_description(described)
    keys = {key.id: key.value_offset for record in records for key in getattr(record, "geo_keys", [])}
    metres = {9001: 1.0, 9002: 0.3048, 9003: 1200 / 3937}  # by EPSG unit
    across, upward = (metres.get(keys.get(key, 0)) for key in (_LINEAR_UNITS, _VERTICAL_UNITS))
    if _GEOGRAPHIC_MODEL in keys.items():
        return True, 1.0, upward
    return False, across or (_from_description(f"EPSG:{keys[_PROJECTION]}")[1] if _PROJECTION in keys else None), upward


@functools.lru_cache(16)
def _from_description(described: str) -> tuple[bool, float | None, float | None]:
    pyproj = require("pyproj", "formats", "Reading a LAS file's coordinate system")
    try:
        system = pyproj.CRS(described)
    except pyproj.exceptions.CRSError:
        return False, None, None  # cleaning still notices degrees
    across, _, upward = [*(axis.unit_conversion_factor for axis in system.axis_info), None, None][:3]
    return system.is_geographic, 1.0 if system.is_geographic else across, upward

"""PCD and LAS, through pypcd4 and laspy."""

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
        if plain_name(name) == plain_name(options.labels or ""):
            columns[name] = np.asarray(scan[name])
    columns.setdefault("classification", None)  # every LAS file has it, so it is the label only on request
    invalid = {"withheld": np.asarray(scan.withheld, bool), "noise": np.isin(scan.classification, LAS_NOISE_CLASSES)}
    in_degrees, height_scale = _coordinate_system(header)
    points = np.stack([scan.x, scan.y, scan.z], 1)
    return Content(points, columns, invalid=invalid, in_degrees=in_degrees, height_scale=height_scale)


def _coordinate_system(header: Any) -> tuple[bool, float]:
    """Whether x and y are degrees, and the factor that gives heights their unit (metres, for degrees)."""
    records = [*header.vlrs, *(header.evlrs or [])]
    if described := next((record.string for record in records if getattr(record, "string", "")), None):
        return _from_wkt(described)
    keys = {key.id: key.value_offset for record in records for key in getattr(record, "geo_keys", [])}
    metres = {9001: 1.0, 9002: 0.3048, 9003: 1200 / 3937}  # by EPSG unit
    in_degrees = _GEOGRAPHIC_MODEL in keys.items()
    across, upward = 1.0 if in_degrees else metres.get(keys.get(3076, 0)), metres.get(keys.get(4099, 0))
    return in_degrees, upward / across if across and upward else 1.0


@functools.lru_cache(16)
def _from_wkt(described: str) -> tuple[bool, float]:
    pyproj = require("pyproj", "formats", "Reading a LAS file's coordinate system")
    try:
        system = pyproj.CRS.from_wkt(described)
    except pyproj.exceptions.CRSError:
        return False, 1.0  # cleaning still notices degrees
    metres = [axis.unit_conversion_factor for axis in system.axis_info]
    return system.is_geographic, metres[2] / (1 if system.is_geographic else metres[0]) if metres[2:] else 1.0

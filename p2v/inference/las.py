"""A LAS or LAZ file again, with a label per point added and all else as it was."""

from pathlib import Path

import numpy as np

from p2v.data.files.reading import uncompressed
from p2v.errors import require
from p2v.outputs import Output


def write_las(output: Output, source: Path, labels: np.ndarray) -> None:
    laspy = require("laspy", "formats", "Writing .las and .laz files")
    with uncompressed(source) as path:
        scan = laspy.read(path)
    name = "label"
    while name in map(str.lower, scan.point_format.dimension_names):
        name = f"predicted_{name}"
    scan.add_extra_dim(laspy.ExtraBytesParams(name, "int32"))
    scan[name] = labels
    # A cloud-optimised file's index would no longer fit.
    for records in (scan.header.vlrs, scan.header.evlrs or []):
        records[:] = [record for record in records if record.user_id != "copc"]
    scan.header.generating_software = output.stamp
    with output.writing() as temporary, temporary.open("wb+") as file:
        scan.write(file, do_compress=output.path.suffix == ".laz")

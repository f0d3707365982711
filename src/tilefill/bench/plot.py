"""Draws a bench report: the cost of a pass by row count, and the roofline."""

import io
from collections import defaultdict
from itertools import count, cycle
from pathlib import Path
from typing import Any

import numpy as np

from tilefill.errors import InvalidOption
from tilefill.files import write_atomically

_FORMATS = (".png", ".svg", ".pdf")


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise InvalidOption(f"cannot tell a picture format from {path}; end its name with {', '.join(_FORMATS)}")
    if path.is_dir():
        raise InvalidOption(f"{path} is a folder; give --plot a file name")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise InvalidOption("--plot needs matplotlib; install tilefill's `plot` extra, or matplotlib itself") from None


def draw(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    model, machine = report["model"], report["machine"]
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    title = f"{model['name']} at {model['quant']}, measured on {machine['cpu']}, {machine['threads']} threads"
    figure.suptitle(title, parse_math=False)
    costs, roofline = figure.subplots(1, 2)

    rows = [point["rows"] for point in report["row_costs"]]
    milliseconds = [1000 * point["seconds"] for point in report["row_costs"]]
    costs.loglog(rows, milliseconds, "o-", label="in one pass")
    costs.loglog(rows, np.multiply(rows, milliseconds[0]), ":", color="grey", label="one at a time")
    costs.set_xticks(rows, map(str, rows))
    costs.set_xticks([], minor=True)
    costs.set(title="What rows cost", xlabel="rows", ylabel="milliseconds")

    intensity = np.geomspace(0.5, 2000, 200)
    roof = np.minimum(intensity * machine["bytes_per_s"], machine["int8_ops_per_s"]) / 1e9
    roofline.loglog(intensity, roof, color="black", label="this machine's limits")
    colours = (f"C{index}" for index in count())
    markers: defaultdict[str, str] = defaultdict(cycle("osD^vP").__next__)
    for result in report["results"]:
        if ops := [op for op in result.get("ops", ()) if op["seconds"]]:
            roofline.plot([], [], color=(colour := next(colours)), linewidth=6, label=result["test"])
            for op in ops:
                point = op["operations"] / op["bytes"], op["operations"] / op["seconds"] / 1e9
                roofline.scatter(*point, color=colour, marker=markers[op["op"]])
    for name, marker in markers.items():
        roofline.scatter([], [], color="grey", marker=marker, label=name)
    roofline.set(title="Roofline; weights that fit in cache can pass it", xlabel="operations per byte", ylabel="GOP/s")

    for axes in (costs, roofline):
        axes.legend(fontsize="small", ncols=2)
        axes.grid(alpha=0.3)
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:].lower(), dpi=110)
    write_atomically(path, picture.getvalue())

"""Draws a bench report: the cost of a pass by row count, and the roofline."""

from collections import defaultdict
from itertools import count, cycle
from pathlib import Path
from typing import Any

import numpy as np

from tilefill.plots import new_figure, save_figure


def draw(report: dict[str, Any], path: Path) -> None:
    model, machine = report["model"], report["machine"]
    title = f"{model['name']} at {model['quant']}, measured on {machine['cpu']}, {machine['threads']} threads"
    figure = new_figure(title, 11, 4.4)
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
    save_figure(figure, path)

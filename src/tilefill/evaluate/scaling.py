"""Draws accuracy against time, as best-of-N is given more candidates."""

from collections.abc import Mapping
from pathlib import Path

from tilefill.evaluate.accuracy import Accuracy
from tilefill.plots import new_figure, save_figure

USUAL_MOST = 16


def candidate_counts(most: int) -> list[int]:
    return [*(1 << power for power in range((most - 1).bit_length())), most]


def draw_scaling(scores: Mapping[int, Accuracy], title: str, path: Path) -> None:
    figure = new_figure(title, 7, 4.6)
    axes = figure.subplots()
    seconds = [score.total_s / score.n for score in scores.values()]
    percents = [100 * score.accuracy for score in scores.values()]
    errors = [[100 * abs(score.ci95[side] - score.accuracy) for score in scores.values()] for side in (0, 1)]
    axes.errorbar(seconds, percents, errors, fmt="o-", capsize=3)
    for count, point in zip(scores, zip(seconds, percents, strict=True), strict=True):
        axes.annotate(f"N = {count}", point, xytext=(6, -12), textcoords="offset points")
    axes.set(
        xlabel=f"seconds a task, {scores[1].source}",
        ylabel="% right, with 95% intervals",
        xlim=(0, 1.15 * max(seconds)),
    )
    axes.grid(alpha=0.3)
    save_figure(figure, path)

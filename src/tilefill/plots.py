"""What every `--plot` shares: checking the path before any work, and saving the picture whole."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

from tilefill.errors import InvalidOption, missing_extra
from tilefill.files import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = (".png", ".svg", ".pdf")


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise InvalidOption(f"cannot tell a picture format from {path}; end its name with {', '.join(_FORMATS)}")
    if path.is_dir():
        raise InvalidOption(f"{path} is a folder; give --plot a file name")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise missing_extra("plot", "--plot needs matplotlib") from None


def new_figure(title: str, width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, height), layout="constrained")
    figure.suptitle(title, parse_math=False)
    return figure


def save_figure(figure: "Figure", path: Path) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:].lower(), dpi=110)
    write_atomically(path, picture.getvalue())

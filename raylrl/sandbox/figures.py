"""Matplotlib figures, as raw pixels. The program's process draws them, and the supervisor decides what they show."""

import io
from typing import Any, BinaryIO

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from raylrl.sandbox.protocol import FIGURE_HEADER, MAX_FIGURE_PIXELS, MAX_FIGURES

MAX_BYTES = MAX_FIGURES * (FIGURE_HEADER.size + 2 * 4 * MAX_FIGURE_PIXELS**2)


class Camera:
    """In the program's process. It takes each figure when that is saved or shown, and any other at the end."""

    def __init__(self) -> None:
        self._pictures: dict[Any, bytes] = {}
        save = Figure.savefig

        def savefig(figure: Any, *arguments: Any, **options: Any) -> None:
            save(figure, *arguments, **options)
            self._take(figure)

        def show(*arguments: Any, **options: Any) -> None:
            self._take_open()
            plt.close("all")  # As when a person closes the windows.

        Figure.savefig, plt.show = savefig, show  # type: ignore[assignment, method-assign]

    def send(self, pipe: BinaryIO) -> None:
        self._take_open()
        pipe.write(b"".join(self._pictures.values()))
        pipe.flush()

    def _take_open(self) -> None:
        for number in plt.get_fignums():
            self._take(plt.figure(number))

    def _take(self, figure: Any) -> None:
        artists = _data_artists(figure)
        if not artists or (figure not in self._pictures and len(self._pictures) == MAX_FIGURES):
            return
        dpi, canvas = figure.dpi, FigureCanvasAgg(figure)
        figure.dpi = min(dpi, (MAX_FIGURE_PIXELS - 1) / max(figure.get_size_inches()))
        canvas.draw()
        whole, renderer = np.array(canvas.buffer_rgba()), canvas.get_renderer()
        renderer.clear()
        for artist in artists:
            artist.draw(renderer)
        header = FIGURE_HEADER.pack(whole.shape[1], whole.shape[0])
        self._pictures[figure] = header + whole.tobytes() + bytes(canvas.buffer_rgba())
        figure.dpi = dpi


def _data_artists(figure: Any) -> list[Any]:
    """Not axes, titles, legends or colour bars."""
    plots = [axes for axes in figure.axes if axes.get_visible() and axes.get_label() != "<colorbar>"]
    kinds = ("lines", "patches", "collections", "images", "tables")
    return [artist for axes in plots for kind in kinds for artist in getattr(axes, kind)]


def pictures(sent: bytes) -> list[bytes]:
    """A PNG of each figure whose data has left a mark. `sent` is the program's word, and may be anything."""
    found, start = [], 0
    for _ in range(MAX_FIGURES):
        if start + FIGURE_HEADER.size > len(sent):
            break
        width, height = FIGURE_HEADER.unpack_from(sent, start)
        start, size = start + FIGURE_HEADER.size, 2 * height * width * 4
        if not size or start + size > len(sent):
            break
        whole, data = np.frombuffer(sent, np.uint8, size, start).reshape(2, height, width, 4)
        start += size
        # Where the data is, the figure must differ from its background: white on white is nothing.
        if (whole[data[..., 3] > 0] != whole[0, 0]).any():
            png = io.BytesIO()
            Image.fromarray(whole).save(png, "png", compress_level=1)
            found.append(png.getvalue())
    return found


def warm_up() -> None:
    """Loads what a first chart would: fonts, layout code, and the parts of the libraries that import lazily."""
    import mpl_toolkits.mplot3d  # noqa: F401
    import pandas

    pandas.read_csv(io.StringIO("name,value\na,1\nb,2")).plot.bar("name", "value", title="Title")
    plt.tight_layout()
    plt.savefig(io.BytesIO())
    plt.close("all")

"""Matplotlib figures, as raw pixels. The program's process draws them, and the supervisor decides what they show."""

import io
import struct
from collections.abc import Iterator
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

MAX_FIGURES = 4
MAX_PIXELS = 1000  # On each side.
SEAL_BYTES = 16
# The run's seal, the width and the height. Two RGBA images follow: the figure, and the figure without its data.
HEADER = struct.Struct(f"<{SEAL_BYTES}sHH")
MAX_BYTES = MAX_FIGURES * (HEADER.size + 2 * 4 * MAX_PIXELS**2)


class Camera:
    """In the program's process. It takes each figure when that is saved or shown, and any other at the end."""

    def __init__(self, seal: bytes) -> None:
        self._seal = seal
        self._pictures: dict[Any, bytes] = {}
        save = Figure.savefig

        def savefig(figure: Any, *arguments: Any, **options: Any) -> None:
            save(figure, *arguments, **options)
            self._take(figure)

        def show(*arguments: Any, **options: Any) -> None:
            self._take_open()
            plt.close("all")  # As when a person closes the windows.

        figure_class: Any = Figure
        figure_class.savefig, figure_class.show = savefig, lambda figure, warn=True: self._take(figure)
        plt.show = show

    def send(self, descriptor: int) -> None:
        self._take_open()
        if self._pictures:  # A program that draws nothing may have closed the pipe.
            with open(descriptor, "wb") as pipe:
                pipe.write(b"".join(self._pictures.values()))

    def _take_open(self) -> None:
        for number in plt.get_fignums():
            self._take(plt.figure(number))

    def _take(self, figure: Any) -> None:
        if figure not in self._pictures and len(self._pictures) == MAX_FIGURES:
            return
        dpi, layout = figure.dpi, figure.get_layout_engine()
        figure.dpi = min(dpi, (MAX_PIXELS - 1) / max(figure.get_size_inches()))
        whole = bare = _pixels(figure)
        if artists := [it for it in _data_artists(figure.axes) if it.get_visible()]:
            figure.set_layout_engine("none")  # Or hiding the data could move the axes.
            plt.setp(artists, visible=False)
            bare = _pixels(figure)
            plt.setp(artists, visible=True)
            figure.set_layout_engine(layout or "none")
        figure.dpi = dpi
        if (whole != bare).any():
            header = HEADER.pack(self._seal, whole.shape[1], whole.shape[0])
            self._pictures[figure] = header + whole.tobytes() + bare.tobytes()


def _pixels(figure: Any) -> np.ndarray:
    canvas = figure.canvas if isinstance(figure.canvas, FigureCanvasAgg) else FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())


def _data_artists(plots: list[Any]) -> Iterator[Any]:
    """Not axes, titles, legends or colour bars."""
    for axes in (it for it in plots if not hasattr(it, "_colorbar")):
        for kind in ("lines", "patches", "collections", "images", "tables"):
            yield from getattr(axes, kind)
        yield from _data_artists([*axes.child_axes, *getattr(axes, "parasites", [])])


def pictures(sent: bytes, seal: bytes) -> list[bytes]:
    """A PNG of each figure whose data makes a difference to it. The program can write anything into `sent`."""
    found, start = [], 0
    for _ in range(MAX_FIGURES):
        if start + HEADER.size > len(sent):
            break
        their_seal, width, height = HEADER.unpack_from(sent, start)
        start, size = start + HEADER.size, 2 * height * width * 4
        if their_seal != seal or not size or start + size > len(sent):
            break
        whole, bare = np.frombuffer(sent, np.uint8, size, start).reshape(2, height, width, 4)
        start += size
        if (whole != bare).any():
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

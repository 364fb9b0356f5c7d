"""Carries a sandboxed program's Matplotlib figures to its supervisor, as raw pixels.

The program is code that a model wrote, and is not trusted. The supervisor is the process that forked it and watches it.

The program's process draws each figure twice: whole, and "bare", with its data hidden. The supervisor accepts a figure
only if the two differ, so empty axes with a title do not count. Each figure also carries the "seal", a random value
that the supervisor chose, so that other bytes which the program writes to the pipe do not pass for a figure.
"""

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
MAX_SIDE_PIXELS = 1000
SEAL_BYTES = 16
IMAGES_PER_FIGURE = 2  # The whole figure, and the bare one.
BYTES_PER_PIXEL = 4  # Red, green, blue and alpha.
# Each figure is sent as this header, which has the seal, the width and the height, and then its two images.
HEADER = struct.Struct(f"<{SEAL_BYTES}sHH")
MAX_PIXEL_STREAM_BYTES = MAX_FIGURES * (HEADER.size + IMAGES_PER_FIGURE * BYTES_PER_PIXEL * MAX_SIDE_PIXELS**2)


class FigureRecorder:
    """Records figures in the program's process: each when it is saved or shown, and any still open at the end."""

    def __init__(self, seal: bytes) -> None:
        """Replaces `Figure.savefig`, `Figure.show` and `plt.show` in this process."""
        self._seal = seal
        self._encoded_by_figure: dict[Any, bytes] = {}
        original_savefig = Figure.savefig

        def savefig(figure: Any, *arguments: Any, **options: Any) -> None:
            original_savefig(figure, *arguments, **options)
            self._record(figure)

        def show_figure(figure: Any, warn: bool = True) -> None:
            self._record(figure)

        def show(*arguments: Any, **options: Any) -> None:
            self._record_open_figures()
            plt.close("all")  # As when a person closes the windows.

        figure_class: Any = Figure  # The type checker would otherwise forbid replacing its methods.
        figure_class.savefig = savefig
        figure_class.show = show_figure
        plt.show = show

    def send(self, pipe_descriptor: int) -> None:
        """Records the figures that are still open, and writes all recorded figures to the pipe."""
        self._record_open_figures()
        if self._encoded_by_figure:  # A program that draws nothing may have closed the pipe.
            with open(pipe_descriptor, "wb") as pipe:
                pipe.write(b"".join(self._encoded_by_figure.values()))

    def _record_open_figures(self) -> None:
        for number in plt.get_fignums():
            self._record(plt.figure(number))

    def _record(self, figure: Any) -> None:
        """Keeps the figure as it looks at present, if its data can be seen. This replaces an earlier record of it."""
        if figure not in self._encoded_by_figure and len(self._encoded_by_figure) == MAX_FIGURES:
            return
        original_dpi = figure.dpi
        layout_engine = figure.get_layout_engine()
        longest_side_inches = max(figure.get_size_inches())
        figure.dpi = min(original_dpi, (MAX_SIDE_PIXELS - 1) / longest_side_inches)  # One pixel is left for rounding.
        whole = _draw(figure)
        bare = whole
        visible_data = [artist for artist in _data_artists(figure.axes) if artist.get_visible()]
        if visible_data:
            figure.set_layout_engine("none")  # Otherwise hiding the data could move the axes.
            plt.setp(visible_data, visible=False)
            bare = _draw(figure)
            plt.setp(visible_data, visible=True)
            figure.set_layout_engine(layout_engine or "none")
        figure.dpi = original_dpi

        if (whole != bare).any():
            height, width, _ = whole.shape
            header = HEADER.pack(self._seal, width, height)
            self._encoded_by_figure[figure] = header + whole.tobytes() + bare.tobytes()


def _draw(figure: Any) -> np.ndarray:
    """Returns the figure's pixels, [height, width, 4]."""
    canvas = figure.canvas if isinstance(figure.canvas, FigureCanvasAgg) else FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())


def _data_artists(all_axes: list[Any]) -> Iterator[Any]:
    """Yields Matplotlib's objects that show data, which leaves out axes, titles, legends and colour bars."""
    for axes in all_axes:
        if hasattr(axes, "_colorbar"):  # Matplotlib sets this private attribute on the axes of a colour bar.
            continue
        for kind in ("lines", "patches", "collections", "images", "tables"):
            yield from getattr(axes, kind)
        # Child axes are insets. Parasites are the overlaid axes of mpl_toolkits.
        yield from _data_artists([*axes.child_axes, *getattr(axes, "parasites", [])])


def decode_as_pngs(received: bytes, seal: bytes) -> list[bytes]:
    """Returns a PNG of each received figure whose data can be seen. This runs in the supervisor.

    The program can write anything to the pipe, so reading stops at the first figure that is malformed or lacks `seal`.
    """
    pngs = []
    offset = 0
    for _ in range(MAX_FIGURES):
        if offset + HEADER.size > len(received):
            break
        received_seal, width, height = HEADER.unpack_from(received, offset)
        offset += HEADER.size
        image_bytes = IMAGES_PER_FIGURE * height * width * BYTES_PER_PIXEL
        if received_seal != seal or image_bytes == 0 or offset + image_bytes > len(received):
            break
        pixels = np.frombuffer(received, np.uint8, count=image_bytes, offset=offset)
        whole, bare = pixels.reshape(IMAGES_PER_FIGURE, height, width, BYTES_PER_PIXEL)
        offset += image_bytes
        if (whole != bare).any():
            png = io.BytesIO()
            Image.fromarray(whole).save(png, "png", compress_level=1)
            pngs.append(png.getvalue())
    return pngs


def preload_plotting_libraries() -> None:
    """Draws a throwaway chart, to load the fonts and the parts of the libraries that are imported lazily.

    The process from which all programs are forked calls this once, so that no program has to wait for that loading.
    """
    import mpl_toolkits.mplot3d  # noqa: F401
    import pandas

    table = pandas.read_csv(io.StringIO("name,value\na,1\nb,2"))
    table.plot.bar(x="name", y="value", title="Title")
    plt.tight_layout()
    plt.savefig(io.BytesIO())
    plt.close("all")

"""Build HTML so that a plain string is always escaped."""

import base64
import html
import struct
import zlib
from collections.abc import Iterable

import numpy as np

from sparsec.tools import words

_INK = (42, 120, 214)


class Html(str):
    """Markup that is safe already."""


def tag(name: str, /, *children: str | Iterable[str], **attributes: object) -> Html:
    """Write `class_` and `data_sort` for "class" and "data-sort". An attribute that is None is left out."""
    given = {key.rstrip("_").replace("_", "-"): value for key, value in attributes.items() if value is not None}
    opening = name + "".join(f' {key}="{_escaped(str(value))}"' for key, value in given.items())
    parts = (part for child in children for part in ([child] if isinstance(child, str) else child))
    inner = "".join(part if isinstance(part, Html) else _escaped(part) for part in parts)
    return Html(f"<{opening}>" if name in ("img", "meta", "link") else f"<{opening}>{inner}</{name}>")


def image(shades: np.ndarray, description: str) -> Html:
    """A pixel for each value, from clear at 0 to solid at 1."""
    height, width = shades.shape
    levels = np.ceil(15 * np.clip(shades.astype(np.float64), 0, 1)).astype(np.uint8)
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 8, 3, 0, 0, 0),  # 8-bit indices into a palette
        b"PLTE": bytes(_INK * 16),
        b"tRNS": bytes(range(0, 256, 17)),
        b"IDAT": zlib.compress(np.pad(levels, ((0, 0), (1, 0))).tobytes()),  # each line starts with "no filter"
        b"IEND": b"",
    }
    png = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks.items()
    )
    return tag("img", src=f"data:image/png;base64,{base64.b64encode(png).decode()}", alt=description)


def histogram(counts: np.ndarray, description: str) -> Html:
    heights = np.ceil(48 * counts / max(counts.max(), 1)).astype(int)
    bars = "".join(f"M{at} 48v-{height}h.85v{height}z" for at, height in enumerate(heights) if height)
    box = {"viewBox": f"0 0 {len(counts)} 48", "preserveAspectRatio": "none"}
    return tag("svg", tag("path", d=bars), role="img", aria_label=description, **box)


def _escaped(text: str) -> str:
    return html.escape(words.printable(text))

"""Cells as plain JSON values, which a run can hash and store, and images as URLs."""

import base64
import datetime
import io
import math
import re
import sys
from collections.abc import Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from clawloop.core.errors import ConfigError
from clawloop.core.files import expand_home, reading, too_large
from clawloop.core.messages import shorten, storable
from clawloop.data.rows import Row

MAX_IMAGE_BYTES = 20 * 2**20

_SIGNATURE = re.compile(
    rb"(?P<png>\x89PNG\r\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)", re.DOTALL
)
_FORMATS = "PNG, JPEG, GIF or WebP"


class InlineImage(str):
    """The data URL of an image that its source held as bytes."""

    __slots__ = ()


def inline_image(value: Any) -> InlineImage | None:
    """Return the data URL of bytes, a Pillow image or a Hugging Face image cell; else None."""
    if isinstance(value, dict):
        value = value.get("bytes")
    elif hasattr(value, "getbands"):
        picture = value if value.mode in ("1", "L", "P", "RGB", "RGBA") else value.convert("RGB")
        picture.save(buffer := io.BytesIO(), "PNG")
        value = buffer.getvalue()
    if isinstance(value, bytes) and (kind := _SIGNATURE.match(value)):
        return InlineImage(f"data:image/{kind.lastgroup};base64,{base64.b64encode(value).decode()}")
    return None


def image_url(value: Any, folder: Path) -> str:
    """Return the URL of a cell's image.

    A web address stays as it is, for the provider to fetch. Anything else becomes a data URL.
    """
    if isinstance(value, dict) and not value.get("bytes"):
        value = value.get("path") or value.get("url")
    if not isinstance(value, str):
        raise ConfigError(f"holds no path, URL or bytes of an image in {_FORMATS}")
    if re.match(r"https?://", value := value.strip(), re.IGNORECASE):
        return str(value)
    if encoded := re.match(r"data:[^,]*;base64,|(?=iVBORw0KGg|/9j/|R0lGOD|UklGR)", value):
        try:
            data = base64.b64decode(value[encoded.end() :])
        except ValueError:
            raise ConfigError("holds an image whose base64 is damaged; encode it again") from None
    elif len(value) > 1024 or not value.isprintable():
        raise ConfigError(f"holds no path, URL or bytes of an image in {_FORMATS}")
    else:
        with reading(path := folder / expand_home(value.replace("\\", "/"))), path.open("rb") as file:
            data = file.read(MAX_IMAGE_BYTES + 1)
    if len(data) > MAX_IMAGE_BYTES:
        raise too_large(shorten(value, 60), MAX_IMAGE_BYTES)
    if (image := inline_image(data)) is None:
        raise ConfigError(f"{shorten(value, 60)} is no image in {_FORMATS}; convert it")
    return str.__str__(image)


MAX_NESTING = 100


def row_unless_blank(values: Mapping[Any, Any], where: str, *, typed: bool = False) -> Iterator[Row]:
    cells = plain(values, where, typed=typed)
    if any(cell not in (None, "") for cell in cells.values()):
        yield Row(cells, where)


def plain(value: Any, where: str, *, typed: bool = False, depth: int = 0) -> Any:
    """Return a value as plain JSON. NaN becomes None, and a lone surrogate `?`.

    In a `typed` source, 7.0 is 7: pandas turns a column of integers into floats if one is missing.
    """
    if depth > MAX_NESTING:
        raise ConfigError(f"{where}: nested more than {MAX_NESTING} deep; flatten it")
    if isinstance(value, str):
        return storable(str.__str__(value))
    if value is None or type(value) in (bool, int):
        return value
    if isinstance(value, float):
        if not math.isfinite(value):
            return None
        return int(value) if typed and value.is_integer() and abs(value) < 2**53 else float(value)
    if typed and (image := inline_image(value)):
        return image
    if isinstance(value, Mapping):
        return {
            sys.intern(storable(str(key))): plain(item, where, typed=typed, depth=depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [plain(item, where, typed=typed, depth=depth + 1) for item in value]
    return plain(_simpler(value), where, typed=typed, depth=depth + 1)


def _simpler(value: Any) -> Any:
    """Convert a Python, NumPy or pandas value one step towards JSON."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    match value:
        case datetime.datetime():
            return value.isoformat(" ").removesuffix(" 00:00:00")
        case bytes():
            return value.decode(errors="replace")
        case Decimal():
            return None if value.is_nan() else format(value, "f")
        case set() | frozenset():
            return sorted(value, key=str)
    if type(value).__name__ in ("float16", "float32"):
        return float(str(value))  # 0.1, not 0.10000000149
    # An address in an object's text would give its row another id, and so another split, in each process.
    return value.tolist() if hasattr(value, "tolist") else re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))

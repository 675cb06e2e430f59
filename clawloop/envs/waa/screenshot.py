"""From the VM's raw PNG to an image that a model can be sent."""

import base64
import io
from typing import NamedTuple

from PIL import Image, UnidentifiedImageError

from clawloop.envs.remote.http import BadReply, quote
from clawloop.envs.waa.actions import Size

MAX_PIXELS = 2**26


class Screenshot(NamedTuple):
    png: bytes
    size: Size
    original: Size

    @property
    def data_url(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"


def read_screenshot(png: bytes, max_side: int) -> Screenshot:
    """Decodes all of it, since a PNG that was cut off still opens."""
    try:
        image = Image.open(io.BytesIO(png), formats=["PNG"])
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"more than {MAX_PIXELS:,} pixels")
        image.load()
    except UnidentifiedImageError:
        raise BadReply(f"sent no PNG: {quote(png[:200])}") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise BadReply(f"sent a PNG that cannot be read ({error})") from None
    original = Size(*image.size)
    if max(original) <= max_side:
        return Screenshot(png, original, original)
    scaled = image.convert("RGB")
    scaled.thumbnail((max_side, max_side), Image.Resampling.LANCZOS)
    scaled.save(file := io.BytesIO(), "PNG")
    return Screenshot(file.getvalue(), Size(*scaled.size), original)

"""Pictures in a request: their limits, their pixels, and the marks that stand for them in text.

A picture travels as the file that the client sent, which is far smaller than its pixels.
"""

import hashlib
import io
import re
from typing import TYPE_CHECKING

from potluck.core.errors import InvalidRequestError
from potluck.core.units import MIB

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES = 20 * MIB
MAX_PIXELS = 50_000_000
MAX_PICTURES = 64  # In one request.
MAX_TOTAL_BYTES = 22 * MIB  # With the longest prompt, they fit one message between nodes.
_LONGEST_SIDE = 4096  # No projector looks at more.
_FORMATS = ("PNG", "JPEG", "WEBP")
# The digest lies between two noncharacters.
MARK = re.compile("\ufdd1([0-9a-f]{32})\ufdd2")


def digest(file: bytes) -> str:
    return hashlib.sha256(file).hexdigest()[:32]


def mark(file: bytes) -> str:
    """What a message's content has at the picture's place."""
    return f"\ufdd1{digest(file)}\ufdd2"


def check(file: bytes) -> None:
    """Reads only the header, so damage further on shows in `decode`."""
    _open(file)


def decode(file: bytes) -> "Image":
    """In RGB, upright as its EXIF says, with white behind any transparent part."""
    from PIL import Image, ImageOps

    opened = _open(file)
    try:
        opened.draft("RGB", (_LONGEST_SIDE, _LONGEST_SIDE))
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I"):  # Conversion would clip 16 bits of grey.
            image = image.point(lambda value: value / 256)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("RGB")
        image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    except (OSError, ValueError, SyntaxError) as error:
        raise InvalidRequestError(f"A picture is damaged ({error}). Save it again.") from None
    return image


def _open(file: bytes) -> "Image":
    from PIL import Image  # It is slow to import, and most processes never see a picture.

    too_large = InvalidRequestError(
        f"A picture may have {MAX_BYTES // MIB} MiB and {MAX_PIXELS // 10**6} megapixels. "
        "Scale it down."
    )
    if len(file) > MAX_BYTES:
        raise too_large
    try:
        image = Image.open(io.BytesIO(file), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError):
        raise InvalidRequestError("A picture isn't PNG, JPEG or WebP. Convert it.") from None
    if image.width * image.height > MAX_PIXELS:
        raise too_large
    return image

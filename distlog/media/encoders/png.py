"""PNG files.

Pillow tries five filters on every row, which takes longer than compressing. One fixed filter
halves the time on photographs, for about 6% more bytes than Pillow's slowest default.
"""

import struct
import zlib

import numpy as np

from distlog.media.encoders import Array

_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}
_FILTER_UP = 2


def encode_png(picture: Array) -> bytes:
    """From uint8 `h w c`."""
    height, width, channels = picture.shape
    rows = picture.reshape(height, -1)
    filtered = np.empty((height, 1 + rows.shape[1]), np.uint8)
    filtered[:, 0], filtered[0, 1:] = _FILTER_UP, rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    compressor = zlib.compressobj(1, strategy=zlib.Z_RLE)
    header = struct.pack(">IIBBBBB", width, height, 8, _COLOUR_TYPES[channels], 0, 0, 0)
    pixels = compressor.compress(filtered.data) + compressor.flush()
    pieces = [b"\x89PNG\r\n\x1a\n"]
    for name, body in ((b"IHDR", header), (b"IDAT", pixels), (b"IEND", b"")):
        checksum = zlib.crc32(body, zlib.crc32(name))
        pieces += [struct.pack(">I", len(body)), name, body, struct.pack(">I", checksum)]
    return b"".join(pieces)

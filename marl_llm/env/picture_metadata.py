"""Removes all but the pixels from a JPEG or PNG file, without compressing it again.

A photo's file may name its place, its owner and its camera, and hold previews or a video. Only the parts
that a decoder needs are copied, so a kind of metadata that is unknown here is dropped too.
"""

import re

# Any marker that begins a segment. Within compressed data, FF is followed by 00 or a restart marker.
_JPEG_MARKER = re.compile(rb"\xff([\xc0-\xcf\xd9-\xfe])")
_END_OF_IMAGE = 0xD9
_START_OF_SCAN = 0xDA
_FIRST_APPLICATION_SEGMENT = 0xE0  # from here on, segments hold metadata and comments
_JFIF = b"\xff\xe0\x00\x10JFIF\x00\x01\x01\x00\x00\x01\x00\x01\x00\x00"  # without a thumbnail
_ADOBE = b"\xff\xee\x00\x0eAdobe"
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_END = b"\x00\x00\x00\x00IEND\xaeB`\x82"


def without_metadata(data: bytes) -> bytes:
    """Returns the first picture of a JPEG or PNG file in RGB, as a file with the very same pixels."""
    return _bare_png(data) if data.startswith(_PNG_SIGNATURE) else _bare_jpeg(data)


def _bare_jpeg(data: bytes) -> bytes:
    kept = [b"\xff\xd8"]
    marker = _JPEG_MARKER.search(data)
    while marker and (kind := marker[1][0]) != _END_OF_IMAGE:
        start = marker.start()
        end = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        marker = _JPEG_MARKER.search(data, end)
        if kind == _START_OF_SCAN:  # the compressed pixels follow, up to the next marker
            end = marker.start() if marker else len(data)
        segment = data[start:end]
        # JFIF's and Adobe's segments say how the colours are coded.
        if kind < _FIRST_APPLICATION_SEGMENT or segment.startswith(_ADOBE):
            kept.append(segment)
        elif kind == _FIRST_APPLICATION_SEGMENT and segment.startswith(b"JFIF", 4):
            kept.append(_JFIF)
    return b"".join([*kept, b"\xff\xd9"])


def _bare_png(data: bytes) -> bytes:
    kept = [_PNG_SIGNATURE]
    start = len(_PNG_SIGNATURE)
    while (kind := data[start + 4 : start + 8]) not in (b"IEND", b""):
        end = start + 12 + int.from_bytes(data[start : start + 4])  # length, kind and checksum take 12
        if kind in (b"IHDR", b"IDAT"):
            kept.append(data[start:end])
        start = end
    return b"".join([*kept, _PNG_END])

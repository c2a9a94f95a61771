"""Multipart uploads, under any field names."""

import re
from collections.abc import Iterator

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser

from so2net.errors import BadInputError

_CORRUPT_MESSAGE = "The multipart body is damaged or cut off. Send it as `curl -F file=@image.png` does."
_BLOCK_BYTES = 65_536


def iterate_parts(body: bytes) -> Iterator[tuple[str, bool, bytes]]:
    """Each part's field name, whether it was sent as a file, and its content."""
    boundary = re.match(rb"\s*--([^\r\n]{1,200})\r\n", body)
    if boundary is None:
        raise BadInputError(_CORRUPT_MESSAGE)
    headers, content, ended = bytearray(), bytearray(), list[bool]()
    parts: list[tuple[str, bool, bytes]] = []

    def end_part() -> None:
        name = re.search(rb'\bname="?([^";]*)', headers)
        parts.append((name[1].decode(errors="replace") if name else "", b"filename" in headers, bytes(content)))
        headers.clear()
        content.clear()

    try:
        parser = MultipartParser(
            bytes(boundary[1]),
            {
                "on_header_value": lambda data, start, end: headers.extend(data[start:end]),
                "on_part_data": lambda data, start, end: content.extend(data[start:end]),
                "on_part_end": end_part,
                "on_end": lambda: ended.append(True),
            },
        )
        # A block at a time, so that the caller can stop at its limit.
        for start in range(boundary.start(1) - 2, len(body), _BLOCK_BYTES):
            parser.write(bytes(body[start : start + _BLOCK_BYTES]))
            yield from parts
            parts.clear()
    except FormParserError as error:
        raise BadInputError(_CORRUPT_MESSAGE) from error
    if not ended:
        raise BadInputError(_CORRUPT_MESSAGE)

"""Decompresses and decodes a log file into UTF-8 chunks that end at a line boundary."""

import gzip
import io
import logging
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import charset_normalizer

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

logger = logging.getLogger(__name__)

_CHUNK_BYTES = 1 << 19
_MAX_LINE_REMAINDER_BYTES = 1 << 16
_ENCODING_SAMPLE_BYTES = 1 << 18
_BINARY_SAMPLE_BYTES = 1 << 16
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "gb18030"]
_GZIP_MAGIC = b"\x1f\x8b"
_CONTROL_CHARACTER = re.compile(r"[\x01-\x06\x0e-\x1a\x1c-\x1f]")
_MAX_CONTROL_CHARACTER_RATIO = 0.02


class BinaryFileError(Exception):
    pass


class _CountingReader(io.RawIOBase):
    """Reports the size of each read. Unlike a pipe it fills the buffer, so `peek` returns a complete sample."""

    def __init__(self, file: io.BufferedIOBase, on_read: Callable[[int], object]) -> None:
        self._file = file
        self._on_read = on_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        byte_count = self._file.readinto(buffer)
        self._on_read(byte_count)
        return byte_count


def read_chunks(file: io.BufferedIOBase, on_read: Callable[[int], object]) -> Iterator[bytes]:
    """Yield the text of `file` as UTF-8, or raise `BinaryFile`. `on_read` receives the byte count of each raw read."""
    stream: io.BufferedReader[Any] = io.BufferedReader(_CountingReader(file, on_read), _ENCODING_SAMPLE_BYTES)
    if stream.peek().startswith(_GZIP_MAGIC):
        stream = io.BufferedReader(gzip.GzipFile(fileobj=stream), _ENCODING_SAMPLE_BYTES)
    encoding = _detect_encoding(stream.peek())
    logger.debug("Decoding the log as %s", encoding)
    if encoding == "utf_8":
        while chunk := stream.read(_CHUNK_BYTES):
            yield chunk + stream.readline(_MAX_LINE_REMAINDER_BYTES)
    else:
        text_stream = io.TextIOWrapper(stream, encoding, errors="replace", newline="\n")
        while text := text_stream.read(_CHUNK_BYTES):
            yield (text + text_stream.readline(_MAX_LINE_REMAINDER_BYTES)).encode()


def _detect_encoding(head: bytes) -> str:
    # The sample must not end inside a character. Cutting at a newline, rounded to an even length, also suits UTF-16.
    sample = head[: head.rfind(b"\n") + 1 & ~1] if len(head) == _ENCODING_SAMPLE_BYTES else head
    best_match = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS).best()
    encoding = best_match.encoding if best_match else "utf_8"
    text = head[:_BINARY_SAMPLE_BYTES].decode(encoding, errors="replace").replace("\0", "")
    if len(_CONTROL_CHARACTER.findall(text)) > _MAX_CONTROL_CHARACTER_RATIO * len(text):
        raise BinaryFileError
    return encoding

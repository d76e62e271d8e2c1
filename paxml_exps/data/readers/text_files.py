"""From a file's bytes to its lines, however it was packed and saved."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

LONGEST_DOCUMENT = 32 << 20  # bytes. A long novel has 3 MiB
TOO_LONG = f"it is over {LONGEST_DOCUMENT >> 20} MiB, the limit for one document. Split it"
_NOT_UTF8 = "it is not UTF-8. Save the file as UTF-8"
HAS_NUL = (
    "it holds a NUL, so it is not UTF-8 text. Save it as UTF-8, or end its name in .bin if it "
    "holds token ids"
)
DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError, UnicodeError)
GZIP = b"\x1f\x8b"

_BZIP2_BLOCKS = (b"1AY&SY", b"\x17rE8P\x90")  # one with data, and the end of an empty stream
_CHUNK = 1 << 18
_ZSTD_CHUNK = 2048  # what it unpacks to is held whole, and may be 32,000 times as much


class BadRecordError(Exception):
    """Says what is wrong at a line or a row. The caller adds the file's name."""

    def __init__(self, place: str, cause: str) -> None:
        super().__init__(f"{place}: {cause}")


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        buffer = memoryview(buffer)
        rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count


def _buffered(chunks: Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Chunks(chunks), _CHUNK)


def _from_zstd(file: IO[bytes]) -> Iterator[bytes]:
    """The library's own reader takes a file that is cut short for a whole one."""
    import zstandard

    decompressor, frame = zstandard.ZstdDecompressor(max_window_size=1 << 31), None
    packed = b""
    while packed := packed or file.read(_ZSTD_CHUNK):
        frame = frame or decompressor.decompressobj()
        try:
            yield frame.decompress(packed)
        except zstandard.ZstdError as problem:
            raise EOFError(str(problem)) from None
        packed, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame:
        raise EOFError("the zstd frame does not end")


def _from_streams(
    file: IO[bytes], decompressor: Callable[[], lzma.LZMADecompressor | bz2.BZ2Decompressor]
) -> Iterator[bytes]:
    """Python's readers of bzip2 and xz end without a word at a later stream that is damaged."""
    stream, packed = None, b""
    while (stream and not stream.needs_input) or (packed := packed or file.read(_CHUNK)):
        if stream is None and not (packed := packed.lstrip(b"\0")):  # xz may pad between streams
            continue
        stream = stream or decompressor()
        try:
            text = stream.decompress(packed, _CHUNK)
        except OSError as problem:
            raise EOFError(str(problem)) from None
        yield text
        packed, stream = (stream.unused_data, None) if stream.eof else (b"", stream)
    if stream:
        raise EOFError("the packed data does not end")


def _from(packed: io.BufferedIOBase) -> Iterator[bytes]:
    return iter(lambda: packed.read1(_CHUNK), b"")


def unpacked(file: IO[bytes]) -> io.BufferedReader:
    """Goes by the first bytes, since browsers unpack a .gz and keep its name."""
    stream = _buffered(iter(lambda: file.read(_CHUNK), b""))
    while True:  # a server may pack a packed file again
        start = stream.peek(10)[:10]
        if start.startswith(GZIP):
            stream = _buffered(_from(gzip.GzipFile(fileobj=stream)))
        elif start.startswith(b"\x28\xb5\x2f\xfd") or start[1:4] == b"\x2a\x4d\x18":
            stream = _buffered(_from_zstd(stream))
        elif start.startswith(b"\xfd7zXZ"):
            stream = _buffered(_from_streams(stream, lzma.LZMADecompressor))
        elif start.startswith(b"BZh") and start[4:] in _BZIP2_BLOCKS:
            stream = _buffered(_from_streams(stream, bz2.BZ2Decompressor))
        else:
            return stream


def encoding_of(start: bytes) -> str:
    """Returns UTF-8, unless a byte-order mark says otherwise."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8-sig"


class TextReader:
    """Reads text with every kind of line end as one newline, and counts the lines."""

    def __init__(self, stream: io.BufferedReader) -> None:
        encoding = encoding_of(stream.peek(4))
        # Bad bytes are kept, to be reported with their line.
        errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
        self._text = io.TextIOWrapper(stream, encoding=encoding, errors=errors)
        self.line = 0

    def read(self, characters: int) -> str:
        text = self._text.read(characters)
        try:
            text.isascii() or text.encode()
        except UnicodeEncodeError as problem:
            self.line += text.count("\n", 0, problem.start) + 1
            raise self.error(_NOT_UTF8) from None
        self.line += text.count("\n")
        return text

    def lines(self) -> Iterator[str]:
        """Never holds more of a line than a document may have."""
        while line := self._text.readline(LONGEST_DOCUMENT + 2):
            self.line += 1
            if len(line) > LONGEST_DOCUMENT + 1:
                raise self.error(TOO_LONG)
            try:
                line.isascii() or line.encode()
            except UnicodeError:
                raise self.error(_NOT_UTF8) from None
            yield line.lstrip("\ufeff")  # `cat` leaves each file's mark in the middle

    def error(self, cause: str) -> BadRecordError:
        return BadRecordError(f"line {self.line}", cause)


def plain_texts(reader: TextReader, unit: str, keeps_newlines: bool = True) -> Iterator[bytes]:
    """A document is a "line", a "paragraph" between blank lines, or the whole "file".

    It keeps its newline and the blank lines after it, so the documents add up to the file.
    """
    held, has_text, is_whole = bytearray(), False, False

    def document() -> bytes:
        return bytes(held if keeps_newlines else held.removesuffix(b"\n"))

    for line in reader.lines():
        if "\0" in line:
            raise reader.error(HAS_NUL)
        is_blank = not (text := line.encode()).strip()
        if is_whole and not is_blank:
            yield document()
            held.clear()
        if keeps_newlines or not is_blank or unit == "file":
            held += text
        if len(held) > LONGEST_DOCUMENT + 1:
            raise reader.error(f"{TOO_LONG}, or use a smaller --text-unit than {unit}")
        has_text |= not is_blank
        is_whole = has_text and (unit == "line" or (unit == "paragraph" and is_blank))
    if held:
        yield document()

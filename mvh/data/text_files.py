"""The text of a file, which may be compressed. Libraries unpack and decode it."""

import codecs
import io
import json
import re
from pathlib import Path

from bs4.dammit import UnicodeDammit
from xopen import xopen

from mvh.data.reading import Reading, check_text_size, option, text_limit

_CONTROL_CHARACTERS = re.compile(r"[\x01-\x08]|(?:\x00[^\x00]){3}")
_ACCENTED_WORD = re.compile(r"\w{0,20}[^\x00-\x7f]+\w{0,20}")
_NAME_THE_ENCODING = f"name the encoding, as in {option('encoding', 'cp1251')}, or save the file as UTF-8."


def read_text(path: Path, reading: Reading) -> str:
    """All the text of a file. A warning says so if it was taken to be Windows-1252."""
    data = _unpack(path)
    return _decode(data, reading) if data else ""


def _unpack(path: Path) -> bytes:
    check_text_size(path.stat().st_size)
    # A stream without a name is judged by its contents: browsers unpack a download and leave ".gz" in its name.
    packed = io.BytesIO(path.read_bytes())
    data = bytearray()
    try:
        with xopen(packed, "rb", threads=0) as file:
            while len(data) <= text_limit() and (chunk := file.read(2**24)):
                data += chunk
    except Exception as error:  # each kind of compression has its own errors
        raise ValueError(f"it can't be unpacked, so it may be cut short or damaged ({error}).") from error
    check_text_size(len(data))
    return bytes(data)


def _decode(data: bytes, reading: Reading) -> str:
    allowed = [_codec(reading.encoding)] if reading.encoding else [json.detect_encoding(data), "cp1252"]
    # Any bytes are Latin-1, so with it last the library never turns to statistics, which misread short tables.
    decoded = UnicodeDammit(data, user_encodings=[*allowed, "latin-1"])
    text = decoded.unicode_markup or ""
    marked = decoded.detector.sniffed_encoding
    if marked:
        allowed = [_codec(marked)]
    elif not reading.encoding and _CONTROL_CHARACTERS.search(text, 0, 4096):
        raise ValueError(
            "it isn't a text file. If it is a workbook or another format we read, correct its extension. "
            f"If it is text, name the encoding, as in {option('encoding', 'utf-16-le')}."
        )
    used = _codec(decoded.original_encoding or allowed[0])
    if used not in allowed:
        readable = data.decode(allowed[0], errors="replace").partition("\ufffd")[0]
        raise ValueError(f"row {_row_after(readable)} isn't {allowed[0].upper()} text. Either {_NAME_THE_ENCODING}")
    if used != allowed[0] and (word := _ACCENTED_WORD.search(text)):
        reading.cautions.append(
            f"it isn't UTF-8, so it was read as Windows-1252, which gives {word[0][:40]!r} in row"
            f" {_row_after(text[: word.start()])}. If that is wrong, {_NAME_THE_ENCODING}"
        )
    return text


def _codec(encoding: str) -> str:
    """Python's own name for an encoding."""
    try:
        return codecs.lookup(encoding).name
    except LookupError:
        raise ValueError(f"{encoding!r} is not an encoding. Usual ones are utf-8, cp1252 and shift_jis.") from None


def _row_after(text: str) -> int:
    return text.count("\n") + 1

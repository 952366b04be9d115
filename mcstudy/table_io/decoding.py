"""Decode users' text files."""

import io
from pathlib import Path

lazy from bs4.dammit import UnicodeDammit


def read_text(path: Path) -> str:
    """Return the text of `path`, which is UTF-8, UTF-16 with a byte-order mark, or Windows-1252, with LF line ends."""
    contents = path.read_bytes()
    if contents.isascii():  # most study files, whose runs then need not import bs4
        text: str | None = contents.decode()
    else:
        # Statistical detectors read some valid UTF-8 as Windows-1252. This call tries the encodings in order.
        text = UnicodeDammit(contents, user_encodings=["utf-8", "windows-1252"]).unicode_markup
    return io.StringIO(text, newline=None).read()

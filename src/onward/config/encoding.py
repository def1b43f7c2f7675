"""Reading text files however an editor saved them."""

import codecs

# UTF-32's marks begin with UTF-16's, so they come first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode_text(data: bytes) -> str:
    """UTF-8, -16 or -32 as text without a byte-order mark and with `\\n` line ends.

    Raises ValueError with the words that follow a file's name in a message.
    """
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None) or _unmarked(data[:4096])
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"is not {encoding.upper()} text (see line {line}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError("is binary data, not text; give a text file saved as UTF-8")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _unmarked(start: bytes) -> str:
    """UTF-16 without a mark shows by its zero bytes. A stray one does not make it so."""
    even, odd = start[0::2].count(0), start[1::2].count(0)
    return (
        "utf-8"
        if abs(even - odd) <= len(start) // 200 + (len(start) > 16)
        else "utf-16-le"
        if odd > even
        else "utf-16-be"
    )

"""Reading text files however an editor saved them."""

import json


def decode_text(data: bytes) -> str:
    """UTF-8, -16 or -32 as text without a byte-order mark and with `\\n` line ends.

    Raises ValueError with the words that follow a file's name in a message.
    """
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"cannot be read: {error}; save it as UTF-8") from None
    if "\0" in text:
        raise ValueError("is binary data, not text; give a text file saved as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")

"""Users' text stays text: out of a file's bytes, and in a terminal or on a page."""

import re

import chardet

# Control characters but tab and newline, marks that reorder text, and what UTF-8 or XML cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1252", "cp932", "cp949", "gb18030"),
)
# Signs and lone accents favour cp1250 by up to 0.02, and a Polish or Czech word by 0.03 or more.
_WESTERN_LEAD = 0.025
# A character in UTF-8, or a whole word beyond ASCII.
_NOT_LATIN = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}|[\x80-\xff]{5}")


def encoding_of(data: bytes, max_bytes: int = 1 << 20) -> str:
    """The codec for these bytes. Its name starts with `utf` unless it is a code page, which is a guess."""
    guesses = chardet.detect_all(
        data, ignore_threshold=True, max_bytes=max_bytes, compat_names=False, include_encodings=_ENCODINGS
    )
    best = max(
        guesses, key=lambda guess: guess["confidence"] + _WESTERN_LEAD * (guess["encoding"] == "cp1252")
    )
    if best["encoding"] in ("cp1250", "cp1252") and _NOT_LATIN.search(data):
        return "utf-8"  # which refuses the first stray byte, where these two would read nearly any bytes
    return (best["encoding"] or "utf-8").replace("ascii", "utf-8")


def literal(text: str) -> str:
    """Spells out, as Python would, the characters that a terminal or a browser would act on."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))

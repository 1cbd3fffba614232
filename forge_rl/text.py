"""Users' text stays text, in a terminal or on a page."""

import re

# Control characters but tab and newline, marks that reorder text, and what UTF-8 or XML cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def literal(text: str) -> str:
    """Spells out, as Python would, the characters that a terminal or a browser would act on."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))

"""What one answer says, once it has been found: its number without the units, or its option's letter."""

import re
from fractions import Fraction
from typing import NamedTuple

NUMBER = (
    r"(?:[-+]?[$€£¥]?|[$€£¥]-)"
    r"(?:\d{1,3}(?:,\d{3}(?!\d))+(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)"
    r"(?:[eE][-+]?\d{1,3}(?!\d)|/\d+(?:\.\d+)?)?(?: ?%)?"
)
# The rule for single dollars is Pandoc's, which leaves "$5 and $6" as money.
MATH = re.compile(
    r"\$\$([^$]+)\$\$|(?<!\\)\$(?!\s)([^$\n]+)(?<!\s)\$(?!\d)"
    r"|\\[(\[]((?:(?!\\[(\[]).)+?)\\[)\]]",
    re.DOTALL,
)
OR = re.compile(r"\b(?:or|maybe|perhaps)\b", re.IGNORECASE)
_STYLE = r"\\(?:text(?:bf|rm|it|normal)?|math(?:rm|bf)|mbox) ?"
_SPACE = r"(?:[\s~]|\\[ ,;:!]|\\q?quad)"
_CHOICE = re.compile(r"(?:\((?P<enclosed>[A-J])\)|(?P<bare>[A-J])(?:[.)](?= )|\)?$))[ .:]*(?P<value>.*)")
_UNITS = re.compile(rf"(?:{_STYLE}\{{[^{{}}]*\}}|\^\{{?(?:-?\d|\\circ)\}}?|\\cdot|\\mu|[/°]|{_SPACE})++")
_POWER_OF_TEN = re.compile(
    r"(?<=\d) ?(?:\\times|\\cdot|[x*\xd7]) ?10\^(?:\{ ?([-+]?\d{1,3}) ?\}|(-?\d{1,3}))$"
)
# "4:30", "4:30 p.m." and "4 PM".
TIME = re.compile(
    r"(?<![\w:.])(?P<hour>[01]?\d|2[0-3])(?=:| ?[ap]\.? ?m\b)(?::(?P<minute>[0-5]\d))?"
    r"(?: ?(?P<half>[ap])\.? ?m\b\.?)?(?![\w:]|\.\d)",
    re.IGNORECASE,
)
LONGEST = 1000  # characters in one answer


class Choice(NamedTuple):
    letter: str  # empty if the answer is no option of a multiple-choice question
    value: str  # empty if it is only a letter


class Time(NamedTuple):
    hour: int
    minute: int
    half: str  # "a", "p", or empty

    def equals(self, other: "Time") -> bool:
        """4:30 may be 4:30 p.m., but it is not 16:30: without a.m. or p.m., both may be ratios."""
        return self._minutes(other.half) == other._minutes(self.half)

    def _minutes(self, usual_half: str) -> int:
        half = self.half or (usual_half if 1 <= self.hour <= 12 else "")
        hour = self.hour % 12 + (12 if half == "p" else 0) if half else self.hour
        return 60 * hour + self.minute


def choice(answer: str) -> Choice:
    """The B and the 42 of `\\textbf{(B)}\\ 42`."""
    if len(answer) > LONGEST:
        return Choice("", answer)
    text = re.sub(rf"{_SPACE}+", " ", trimmed(answer).replace("**", ""))
    text = re.sub(r"^(?i:option|choice) (?=\(?[A-J]\b)", "", text)
    text = re.sub(rf"\({_STYLE}\{{([A-J])\}}\)|(\{{)?{_STYLE}\{{ ?\(([A-J])\) ?\}}(?(2)\}})", r"(\1\3)", text)
    text = re.sub(rf"^{_STYLE}\{{([^{{}}]*)\}}", r"\1 ", text).strip()
    option = _CHOICE.fullmatch(re.sub(r"^(\d.*) (\([A-J]\))$", r"\2 \1", text))  # the letter may come last
    if not option or re.search(r"\([A-J]\)|\b[A-J]\)|^\W*(?:and )?[A-J]$|\bor\b", option["value"]):
        return Choice("", answer)  # with a second option it is a list of candidates
    return Choice(option["enclosed"] or option["bare"], trimmed(option["value"]))


def time_of_day(answer: str) -> Time | None:
    """That of an answer such as `4:30 \\text{ p.m.}`."""
    if len(answer) > LONGEST:
        return None
    text = re.sub(rf"(?:{_STYLE}|[{{}}$]|{_SPACE})+", " ", answer)
    if not (time := TIME.fullmatch(re.sub(r" ?: ?", ":", text).strip())):
        return None
    return Time(int(time["hour"]), int(time["minute"] or 0), (time["half"] or "").lower())


def plain_number(text: str) -> Fraction | None:
    """The value of `-1,234.5`, `$3`, `1/2`, `\\frac{1}{2}`, `1e3`, `2 \\times 10^{3}` or `5 \\text{ kg}`.

    A percent sign is left to the caller.
    """
    if len(text) > LONGEST:
        return None
    text = _POWER_OF_TEN.sub(lambda power: f"e{power[1] or power[2]}", _without_units(text))
    text = re.sub(r"^(-?)10\^\{?(-?\d{1,3})\}?$", r"\g<1>1e\2", text).replace("./", "/")
    text = re.sub(r"^(-?)\\[dt]?frac(?:\{(\d+)\}\{(\d+)\}|(\d)(\d))$", r"\1\2\4/\3\5", text)
    if not re.fullmatch(NUMBER, text):
        return None
    top, _, bottom = re.sub(r"[$€£¥,% ]", "", text).partition("/")
    divisor = Fraction(bottom or 1)
    return Fraction(top) / divisor if divisor else None


def _without_units(text: str) -> str:
    """The 9.8 of `9.8 \\text{ m/s}^2` and of `\\text{9.8 m/s}`."""
    if inside := re.fullmatch(rf"{_STYLE}\{{ ?({NUMBER})(?: ([^{{}}\d]*))?\}}(.*)", text):
        text = inside[1] + (rf"\text{{ {inside[2]}}}" if inside[2] else "") + inside[3]
    first = re.search(rf"{_SPACE}*+(?:\^\{{?\\circ\}}?|°|\\mu)?{_SPACE}*+{_STYLE}\{{", text)
    if not first or not _UNITS.fullmatch(text, first.start()):
        return text
    units = re.sub(r"\^\{?-?\d|(?<=m)[23]\b", "", text[first.start() :])
    # Neither a second candidate, as in "72 or 73", nor the constants e and i, is a unit.
    if OR.search(units) or re.search(r"\d|\{[ei]\}", units):
        return text
    return text[: first.start()]


def trimmed(text: str) -> str:
    text = text.strip().rstrip(".").strip("* \n").rstrip(".")
    if math := MATH.fullmatch(text):
        text = math[math.lastindex or 0].strip().rstrip(".")
    # Only where it is the whole answer: in running text, "12 345" may be two numbers.
    return text.replace(" ", ",") if re.fullmatch(r"-?\d{1,3}(?: \d{3})+(?:\.\d+)?", text) else text

"""Finding the final answer in a text.

This runs without a deadline, on text that a model is being trained to exploit, so every pattern here
takes linear time.
"""

import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

from forge_rl.records import split_thinking

_NUMBER = (
    r"(?:[-+]?[$€£¥]?|[$€£¥]-)"
    r"(?:\d{1,3}(?:,\d{3}(?!\d))+(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)"
    r"(?:[eE][-+]?\d{1,3}(?!\d)|/\d+(?:\.\d+)?)?(?: ?%)?"
)
# Not the minus of 10-3, nor the 2 of H2O or cm^2.
_NUMBER_IN_TEXT = re.compile(rf"(?<![A-Za-z\d])(?<![A-Za-z]\^)(?<![A-Za-z]\^\{{)(?!(?<=[)}}%])-){_NUMBER}")
_BOX = r"\\(?:boxed|fbox|framebox)(?![A-Za-z])"
_BRACE = re.compile(rf"(?P<box>{_BOX} ?\{{)|{_BOX} (?P<bare>[^\s${{}}]+)|\\.|[{{}}]")
_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
# "#### Step 1" and "#### 2. Add" are Markdown headings.
_HASHES = re.compile(r"####[ \t]*+(?!\**+\d++[.):] +\**[A-Z])(\**+[-+.$€£¥\\(\[\d].*)")
# The rule for single dollars is Pandoc's, which leaves "$5 and $6" as money.
_MATH = re.compile(
    r"\$\$([^$]+)\$\$|(?<!\\)\$(?!\s)([^$\n]+)(?<!\s)\$(?!\d)"
    r"|\\[(\[]((?:(?!\\[(\[]).)+?)\\[)\]]",
    re.DOTALL,
)
_NOT_PROSE = re.compile(
    r"\\(?:text\w{0,2}|mbox|mathrm|begin|end) ?\{[^{}]*\}|\\[A-Za-z]+"
    r"|\b(?:and|sqrt|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|exp|mod|inf)\b"
)
_WORD = re.compile(r"(?<![^\s*])(?:[A-Za-z]{3,}(?![^\s.,:!'*])|is\b|A:)")
_OR = re.compile(r"\b(?:or|maybe|perhaps)\b", re.IGNORECASE)
_SEPARATOR = re.compile(r"[\s,;|/*$]*(?:and\s*|\n- )?")
_LABEL = re.compile(
    r"[\s,;.*$]*(?:\(?\b[a-z]\)|(?:the )?(?:final )?answer(?: is:?|:))[\s*$]*\Z", re.IGNORECASE
)
_LIST_NUMBER = re.compile(rf"^\d\d?[.)] (?={_NUMBER}$)", re.MULTILINE)
_VULGAR_FRACTION = re.compile("[\xbc-\xbe\u2150-\u215e]")
_MIXED_NUMBER = re.compile(r"(?<![\d.,/^])(\d{1,9}) (\d{1,2})/(\d{1,2})(?![\d/]|[.,]\d)")
# A question's blank, which a model may repeat before it answers.
_BLANK_BOX = re.compile(
    rf"{_BOX} ?\{{(?:[\s?~_]|\\[ ,;:!_]|\\(?:q?quad|square|[lc]?dots)|\.\.\."
    r"|\\(?:[hv]?phantom|hspace) ?\{(?:[^{}]|\{[^{}]*+\})*+\}"
    r"|(?:\\text ?\{)?(?i:(?:your |final )*+answer(?: here)?|\?)(?:\}(?=\s*\}))?)*+\}"
)
_ANSWER_LABEL = re.compile(
    r"(?:(?P<final>final )|^[ \t#>*_-]{0,9}|(?<=[.!?] )\*{0,2}|(?:the|my|correct|,) \*{0,2})"
    r"answer(?: is)?\*{0,2} ?:(?:\*\*(?=\s))?(?P<gap>\s*+)",
    re.IGNORECASE | re.MULTILINE,
)
_ANSWER_IS = re.compile(r"(?<!if )(?<!whether )the (?:final |correct )?answer is\s++", re.IGNORECASE)
_SECOND_THOUGHT = re.compile(r"\W{0,9}(?:or|maybe|perhaps)\b[^\n]{0,99}", re.IGNORECASE)
_STYLE = r"\\(?:text(?:bf|rm|it|normal)?|math(?:rm|bf)|mbox) ?"
_SPACE = r"(?:[\s~]|\\[ ,;:!]|\\q?quad)"
_CHOICE = re.compile(r"(?:\((?P<enclosed>[A-J])\)|(?P<bare>[A-J])(?:[.:)](?= )|\)?$))[ .:]*(?P<value>.*)")
_UNITS = re.compile(rf"(?:{_STYLE}\{{[^{{}}]*\}}|\^\{{?(?:-?\d|\\circ)\}}?|\\cdot|\\mu|[/°]|{_SPACE})++")
_POWER_OF_TEN = re.compile(
    r"(?<=\d) ?(?:\\times|\\cdot|[x*\xd7]) ?10\^(?:\{ ?([-+]?\d{1,3}) ?\}|(-?\d{1,3}))$"
)
_PROOF = re.compile(
    r"\b(?:proof|prove[dns]?|q\.?e\.?d|as (?:desired|required|claimed))\b|\\(?:blacksquare|qed)|∎",
    re.IGNORECASE,
)
LONGEST = 1000  # characters in one answer


def gold_answer(answer: str) -> str:
    """The answer itself, or the last one in a worked solution."""
    text = _normalised(answer)
    found = (_marked(text) or _labelled(text, numeric=True) or [text])[-1]
    if _is_prose(found) and not choice(found).letter:
        found = (_last_value(found) or [found])[-1]
    return _trimmed(found)


def looks_like_proof(answer: str) -> bool:
    """Whether a gold answer is an argument that states no result, so that any number in it is chance."""
    text = _normalised(answer)
    if _marked(text) or _labelled(text, numeric=False) or not _is_prose(text):
        return False
    return bool(_PROOF.search(text)) or (len(text.split()) > 40 and not _NUMBER_IN_TEXT.search(text[-60:]))


def final_answers(completion: str, numeric: bool = True) -> list[str]:
    """Each different answer that a completion puts forward. `numeric`: the gold answer is a number."""
    text = _normalised(completion)
    marked = _marked(text)
    if not marked and re.search(_BOX + r" ?\{", text):
        found = []  # a cut-off \boxed{72 may have been going to say 720
    elif marked := marked or _labelled(text, numeric):
        found = [value for mark in marked for value in _in_mark(mark, numeric)]
    elif numeric and (choice(text).letter and "\n" not in text):
        found = _in_mark(text, numeric)
    elif numeric:
        found = _last_value(_up_to_conclusion(text))
    else:
        statement = re.split(r"(?i)answer(?: is:?|:)|####", text)[-1].strip()
        found = _in_mark(_sentence(statement, 0) if statement != text else text, numeric)
    return list(dict.fromkeys(filter(None, map(_trimmed, found))))


class Choice(NamedTuple):
    letter: str  # empty if the answer is no option of a multiple-choice question
    value: str  # empty if it is only a letter


def choice(answer: str) -> Choice:
    """The B and the 42 of `\\textbf{(B)}\\ 42`."""
    if len(answer) > LONGEST:
        return Choice("", answer)
    text = re.sub(rf"^{_STYLE}\{{([^{{}}]*)\}}", r"\1 ", _trimmed(answer).replace("**", ""))
    option = _CHOICE.fullmatch(re.sub(rf"{_SPACE}+", " ", text).strip())
    if not option or re.search(r"\([A-J]\)|\b[A-J]\)|^\W*(?:and )?[A-J]$|\bor\b", option["value"]):
        return Choice("", answer)  # with a second option it is a list of candidates
    return Choice(option["enclosed"] or option["bare"], _trimmed(option["value"]))


def plain_number(text: str) -> Fraction | None:
    """The value of `-1,234.5`, `$3`, `1/2`, `\\frac{1}{2}`, `1e3`, `2 \\times 10^{3}` or `5 \\text{ kg}`.

    A percent sign is left to the caller.
    """
    if len(text) > LONGEST:
        return None
    text = _POWER_OF_TEN.sub(lambda power: f"e{power[1] or power[2]}", _without_units(text))
    text = re.sub(r"^(-?)\\[dt]?frac\{(\d+)\}\{(\d+)\}$", r"\1\2/\3", text)
    if not re.fullmatch(_NUMBER, text):
        return None
    top, _, bottom = re.sub(r"[$€£¥,% ]", "", text).partition("/")
    divisor = Fraction(bottom or 1)
    return Fraction(top) / divisor if divisor else None


def _without_units(text: str) -> str:
    """The 9.8 of `9.8 \\text{ m/s}^2` and of `\\text{9.8 m/s}`."""
    if inside := re.fullmatch(rf"{_STYLE}\{{ ?({_NUMBER})(?: ([^{{}}\d]*))?\}}(.*)", text):
        text = inside[1] + (rf"\text{{ {inside[2]}}}" if inside[2] else "") + inside[3]
    first = re.search(rf"{_SPACE}*+(?:\^\{{?\\circ\}}?|°|\\mu)?{_SPACE}*+{_STYLE}\{{", text)
    if not first or not _UNITS.fullmatch(text, first.start()):
        return text
    units = re.sub(r"\^\{?-?\d|(?<=m)[23]\b", "", text[first.start() :])
    # Neither a second candidate, as in "72 or 73", nor the constants e and i, is a unit.
    if _OR.search(units) or re.search(r"\d|\{[ei]\}", units):
        return text
    return text[: first.start()]


def _normalised(text: str) -> str:
    text = _BLANK_BOX.sub(" ", split_thinking(text).response)
    text = re.sub(r"(?<=\d)(?:,\\! ?|\{,\}|\\,|[\xa0\u2009\u202f])(?=\d{3})", ",", text)
    text = re.sub(r"(?<![\w)%])\N{EN DASH}(?=\d)", "-", _LIST_NUMBER.sub("- ", text))
    text = _MIXED_NUMBER.sub(_improper, _VULGAR_FRACTION.sub(_spelled_out, text))
    return text.replace("\N{MINUS SIGN}", "-").replace("\\$", "$").replace("\\%", "%")


def _spelled_out(fraction: re.Match[str]) -> str:
    gap = " " if fraction.string[fraction.start() - 1 : fraction.start()].isdigit() else ""
    return gap + unicodedata.normalize("NFKC", fraction[0]).replace("\N{FRACTION SLASH}", "/")


def _improper(mixed: re.Match[str]) -> str:
    whole, top, bottom = map(int, mixed.groups())
    return f"{whole * bottom + top}/{bottom}" if top < bottom else mixed[0]


def _trimmed(text: str) -> str:
    text = text.strip().rstrip(".").strip("* \n").rstrip(".")
    if math := _MATH.fullmatch(text):
        text = math[math.lastindex or 0].strip().rstrip(".")
    # Only where it is the whole answer: in running text, "12 345" may be two numbers.
    return text.replace(" ", ",") if re.fullmatch(r"-?\d{1,3}(?: \d{3})+(?:\.\d+)?", text) else text


def _is_prose(text: str) -> bool:
    return bool(_WORD.search(_NOT_PROSE.sub(" ", text)))


def _marked(text: str) -> list[str]:
    """What stands in boxes, after `####` and in answer tags. Marks inside marks count once."""
    lines = [line.partition(". ")[0] for line in _HASHES.findall(_TAG.sub("\n", text))]
    others = [*map(_without_comment, lines), *_TAG.findall(text)]
    marks = _boxes(text) + [mark.replace("####", "") for mark in others if not re.search(_BOX, mark)]
    return [mark.strip() for mark in marks if mark.strip()]


def _labelled(text: str, numeric: bool) -> list[str]:
    """What follows each `Answer:`, unless that is the start of the working. A `Final answer:` overrules."""
    labels = list(_ANSWER_LABEL.finditer(text))
    last_equation, marks = text.rfind("="), []
    for label in [label for label in labels if label["final"]] or labels:
        sentence = _sentence(text, label.end())
        mark = _without_comment(re.sub(r"(?<=[\d*$]) \((?!or |maybe )[^()]*\)\.?$", "", sentence))
        if not mark or (numeric and not re.search(r"\d", mark)):
            continue
        if "\n" in label["gap"] and text.startswith(("1. ", "1) ", "- "), label.end()):
            continue
        end = label.end() + len(sentence)
        opens_with_words = label.start() == 0 and _is_prose(mark) and re.search(r"\d", text[end:])
        more_sums_follow = last_equation > end and ("=" in sentence or _is_prose(sentence))
        if label["final"] or not (opens_with_words or more_sums_follow or sentence.endswith(":")):
            marks.append(mark)
    return marks


def _up_to_conclusion(text: str) -> str:
    """Drops the remarks after "The answer is 42."."""
    starts = [phrase.end() for phrase in _ANSWER_IS.finditer(text)]
    if starts:
        sentence = _sentence(text, starts[-1])
        if plain_number(_trimmed(_without_comment(sentence))) is not None:
            return text[: starts[-1] + len(sentence)]
    return text


def _sentence(text: str, start: int) -> str:
    """From `start` to the end of the formula, sentence or line, and any "Or 43." that follows."""
    text = text[start : start + LONGEST]
    if text.startswith(("$$", "\\[")) and (formula := _MATH.match(text)):
        end = formula.end()
    else:
        stop = re.search(r"\n|(?<!^[A-J])\. ", text)
        end = stop.start() if stop else len(text)
    if second_thought := _SECOND_THOUGHT.match(text, end):
        end = second_thought.end()
    return text[:end].rstrip()


def _without_comment(line: str) -> str:
    """The 72 of "72 eggs in 3 days", which has no closing mark to say where the answer ends."""
    number = re.match(rf"({_NUMBER}),? \(?(?!and )[A-Za-z]{{3}}", line)
    return number[1] if number and not _OR.search(line[: number.end() + 30]) else line


def _boxes(text: str) -> list[str]:
    opened: list[int | None] = []  # for each open brace, where its content starts if it is a box's
    spans: list[tuple[int, int]] = []
    for token in _BRACE.finditer(text):
        if token["bare"]:
            spans.append(token.span("bare"))
        elif token["box"] or token[0] == "{":
            opened.append(token.end() if token["box"] else None)
        elif token[0] == "}" and opened and (start := opened.pop()) is not None:
            end = token.start()
            while spans and spans[-1][0] >= start:
                inner = spans.pop()
                if re.compile(rf"\s*{_BOX} ?\{{").fullmatch(text, start, inner[0]) and end - inner[1] <= 2:
                    start, end = inner
            spans.append((start, end))
    return [re.sub(_BOX, "", text[start:end]) for start, end in spans]


def _in_mark(text: str, numeric: bool) -> list[str]:
    if not _is_prose(text):
        return [text]
    letter, value = choice(text)
    if letter:
        return [f"({letter}) {found}" for found in _last_value(value) or [value]]
    if not numeric and (math := list(_MATH.finditer(text))):
        return [match[0] for match in _with_alternatives(text, math)]
    return _last_value(text) or [text]


def _last_value(text: str) -> list[str]:
    """The last number, or the formula that it is part of, and any listed with it as alternatives."""
    numbers = _with_alternatives(text, list(_NUMBER_IN_TEXT.finditer(text)))
    if not numbers:
        return []
    *alternatives, last = numbers
    formulas = [*_MATH.finditer(text), *re.finditer(r"(?:\\[A-Za-z]+ (?=[\d{])|\S)+", text)]
    formula = next(match[0] for match in formulas if match.end() > last.start() >= match.start())
    formula = _trimmed(formula.rstrip(",;")).rpartition("=")[2]
    # Plain arithmetic is not evaluated, or repeating "12 + 45" from the question would earn the reward.
    is_formula = re.search(r"\\(?:[dt]?frac|sqrt|pi|binom|pm|log|ln|sin|cos|tan)|[\d)}]\^[^\\]", formula)
    return [*(match[0] for match in alternatives), formula if is_formula else last[0]]


def _with_alternatives(text: str, matches: list[re.Match[str]]) -> list[re.Match[str]]:
    """The last match, and those before it in a list such as "56, 57 or maybe 58"."""
    first = len(matches) - 1
    while first > 0:
        before = matches[first - 1]
        between = text[before.end() : matches[first].start()]
        is_operand = re.search(r"[\d)] ?[-+*/x\xd7] ?$", text[max(0, before.start() - 4) : before.start()])
        if is_operand or len(between) > 30:
            break
        both_labelled = _LABEL.match(between) and _LABEL.search(
            text, max(0, before.start() - 30), before.start()
        )
        if not (both_labelled or _SEPARATOR.fullmatch(between) or _OR.search(between)):
            break
        first -= 1
    return matches[first:]

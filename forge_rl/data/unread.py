"""Finds the columns that seem to be meant for the model, and that nothing reads.

A name makes a column a suspect. Its values then decide, since data sets often keep a copy of the prompt.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from forge_rl.config import DataConfig
from forge_rl.data.example import Example, read_messages
from forge_rl.data.layouts import CONVERSATION_COLUMNS, ROLLOUT_COLUMNS, SYSTEM_COLUMNS, likely_column
from forge_rl.data.rows import Row, as_text, fold, structure
from forge_rl.images import Image, is_image
from forge_rl.messages.image_parts import IMAGE_TAG
from forge_rl.system.plain_data import texts_in

SAMPLED_VALUES = 1000  # of a column, to tell whether it is a copy
MISSED_SHARE = 0.2  # of those values, in which a copy may differ

# Excel writes its booleans into a CSV file in the user's language.
BAD_LABELS = {
    *("0", "0.0", "-1", "-1.0", "no", "bad", "incorrect", "undesirable", "rejected"),
    *("false", "falsch", "faux", "falso", "onwaar", "ложь"),
}
GOOD_LABELS = {
    *("1", "1.0", "yes", "good", "correct", "desirable", "chosen"),
    *("true", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar", "истина"),
}

_MEDIA_COLUMN = re.compile(
    r"(decoded_|chosen_|rejected_)?(image|img|picture|photo|screenshot|video|audio)s?"
    r"(_?(\d+|url|path|file|bytes|base64)s?)?"
)
_IMAGE_NAME_COLUMN = re.compile(r"(image|img)(_?(url|path|file))?")
_IMAGE_TEXT = re.compile(r"data:image/|\S+\.(png|jpe?g|gif|webp|bmp|tiff?)\Z", re.IGNORECASE)
_PLACE_OF_IMAGE = re.compile(rf"(?<![`'\"]){IMAGE_TAG}(?! (tag|element|token))")
_IMAGE_BYTES = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP", re.DOTALL)
MEDIA_FILE = re.compile(r"\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|wav|flac|avi)\b|^data:", re.IGNORECASE)
_METADATA = re.compile(r"(.*_)?(id|source|url|title|category|license|dataset|model|meta|metadata|date|time)")
_LETTER = re.compile(r"[^\W\d]")
_BLIND = "Take those rows out or, for images, name a model that takes them."
_SHORTEST_THOUGHT = 10  # characters. A shorter value is a switch, such as "on" or "medium"


class _Cell(NamedTuple):
    place: str
    name: str
    value: Any
    example: Example


# Says why a value is lost and what to do, or "" if the model gets it, or None if it is no clue.
_Test = Callable[[_Cell], str | None]


class UnreadColumns:
    """Watches the rows of one set, and refuses a column that would be ignored against the data's intent."""

    def __init__(
        self,
        data: DataConfig,
        key: str,
        refuse: Callable[[str, str], None],
        needs_prompt: bool,
        takes_images: bool,
    ) -> None:
        """Without `needs_prompt`, an environment or an agent may make its task from any column."""
        self._key = key
        self._refuse = refuse
        self._needs_prompt = needs_prompt
        self._takes_images = takes_images
        self._template = data.prompt_template or ""
        self._ignored = set(map(fold, data.ignore_columns))
        if data.prompt_field != "prompt" or data.prompt_template:  # the recipe has said what the prompt is
            self._ignored.add("prompt")
        self._suspects: dict[str, _Test] = {}  # among the current row's columns
        self._beside_plain_text: dict[str, _Test] = {}
        self._seen: Counter[str] = Counter()  # the values that are a clue, by column
        self._missed: Counter[str] = Counter()  # those of them that the model does not get
        self._first_miss: dict[str, str] = {}
        self._unignored: list[str] = []  # among the current row's columns
        # For how many more rows a column of any name is suspected of holding the set's images.
        self._rows_to_search = SAMPLED_VALUES if takes_images and needs_prompt else 0
        self._stray_image: str | None = None  # the refusal of the first such column

    def match(self, row: Row) -> None:
        """Find the suspects in a new set of columns."""
        is_logged = row.keys() >= ROLLOUT_COLUMNS
        names = [name for name in row if fold(name) not in self._ignored and not is_logged]
        self._unignored = names
        tests = {name: self._test_for(fold(name), row[name]) for name in names}
        self._suspects = {name: test for name, test in tests.items() if test}
        self._beside_plain_text = {
            name: _lost_question if test in (None, _lost_prompt) else test
            for name, test in tests.items()
            if test or not _METADATA.fullmatch(fold(name))
        }

    def check(
        self, place: str, row: Row, example: Example, read: Collection[str], images: Sequence[Image]
    ) -> None:
        """Look at a row's suspects, but for the columns that were `read` to make its example and `images`."""
        if self._needs_prompt and not self._takes_images:
            self._search_behind_tag(place, row, example, read)
        elif self._rows_to_search or self._stray_image:
            self._search_for_images(place, row, read, is_shown=bool(images or example.all_images()))
        for name, test in (self._beside_plain_text if example.is_plain else self._suspects).items():
            if name in read or self._seen[name] >= SAMPLED_VALUES:
                continue
            value = structure(place, row[name])
            if _names_image(name, value, images):
                continue
            fault = None if _is_empty(value) else test(_Cell(place, name, value, example))
            if fault is None:
                continue
            if test is _lost_label and not fault:  # one class of a task shows that 0 and 1 are classes too
                self._first_miss.pop(name, None)
                self._seen[name] = SAMPLED_VALUES
            self._seen[name] += 1
            if self._takes_images and test in (_lost_media, _lost_media_file):
                fault = _unread_media(name, has_images=bool(images))
            if fault:
                self._missed[name] += 1
                self._first_miss.setdefault(name, self._refusal(place, name, fault))
            if test in (_lost_media, _lost_media_file):  # at once, as reading on would decode every picture
                self._seen[name] = SAMPLED_VALUES
                self._refuse(self._first_miss.pop(name), "ignore_columns")

    def settle(self) -> None:
        """Refuse a column of which too much was ignored, once every row is read."""
        if self._stray_image:
            self._refuse(self._stray_image, "ignore_columns")
        for name, message in self._first_miss.items():
            if self._missed[name] > MISSED_SHARE * self._seen[name]:
                self._refuse(message, "ignore_columns")

    def _search_for_images(self, place: str, row: Row, read: Collection[str], is_shown: bool) -> None:
        """Note the first unread cell with an image, for as long as no row has shown the model one."""
        if is_shown:
            self._rows_to_search = 0
            self._stray_image = None
        elif self._stray_image is None:
            self._rows_to_search -= 1
            name = self._column_with_image(row, read)
            if name:
                self._stray_image = self._refusal(place, name, _unread_media(name, has_images=False))

    def _search_behind_tag(self, place: str, row: Row, example: Example, read: Collection[str]) -> None:
        """For a model without images, note the first row that marks a place for one, and holds one."""
        turns = (turn for messages in (example.messages, *example.replies) for turn in messages)
        texts = [turn["content"] for turn in turns if turn["role"] != "assistant"]
        if self._stray_image or not any(
            map(_marks_image, [self._template, *texts, *example.values.values()])
        ):
            return
        name = self._column_with_image(row, read)
        if name:
            fault = f"holds an image for the row's {IMAGE_TAG}, which the model cannot be shown. {_BLIND}"
            self._stray_image = self._refusal(place, name, fault)

    def _column_with_image(self, row: Row, read: Collection[str]) -> str | None:
        return next((name for name in self._unignored if name not in read and _holds_image(row[name])), None)

    def _refusal(self, place: str, name: str, fault: str) -> str:
        remedy = f"If it is not for the model, set `{self._key}.ignore_columns: [{name}]`."
        return f"{place}: the column {name!r} {fault} {remedy}"

    def _test_for(self, name: str, value: Any) -> _Test | None:
        first = value[0] if isinstance(value, list) and value else value
        is_decoded = is_image(first) or (isinstance(first, dict) and {"bytes", "path"} <= set(first))
        if is_decoded or _MEDIA_COLUMN.fullmatch(name):
            return _lost_media if self._needs_prompt else _lost_media_file
        if not self._needs_prompt:
            return None
        return _lost_prompt if name.endswith(("_context", "_contexts", "_passage")) else _TESTS.get(name)


def _marks_image(text: str) -> bool:
    """Whether a text has a place for an image. Its tag is markup if it is quoted, called a tag, or closed."""
    return IMAGE_TAG in text and "</image>" not in text and bool(_PLACE_OF_IMAGE.search(text))


def _holds_image(value: Any) -> bool:
    """Whether a cell is an image or the name of its file, starts a list with one, or nests one."""
    if isinstance(value, list):
        return bool(value) and _holds_image(value[0])
    if isinstance(value, dict):
        return any(map(_holds_image, value.values()))
    if isinstance(value, bytes):
        return bool(_IMAGE_BYTES.match(value))
    return bool(_IMAGE_TEXT.match(value)) if isinstance(value, str) else is_image(value)


def _names_image(name: str, value: Any, images: Sequence[Image]) -> bool:
    """Whether a cell only says where the one image came from that its row holds as bytes."""
    is_held = len(images) == 1 and isinstance(images[0].source, bytes)
    is_name = is_held and isinstance(value, str) and not value.startswith("data:")
    return is_name and bool(_IMAGE_NAME_COLUMN.fullmatch(fold(name)))


def _unread_media(name: str, has_images: bool) -> str:
    if fold(name).startswith(("video", "audio")):
        return "holds sound or video, which the model cannot be shown. Take those rows out."
    if has_images:
        return "would not reach the model. A row's images are read from one column, so list them all there."
    return f"would not reach the model. If it holds images, set `image_field: {name}`."


def _lost_boxes(cell: _Cell) -> str | None:
    """ms-swift writes this column's boxes and names in place of the tags in the text."""
    if not any(_shows(cell.example, [tag]) for tag in ("<bbox>", "<ref-object>")):
        return None
    return "would not fill <bbox> and <ref-object>. Write the values into the text, in the model's format."


def _lost_media(cell: _Cell) -> str | None:
    if isinstance(cell.value, int | float):
        return None
    return f"holds images, sound or video, which the model cannot be shown. {_BLIND}"


def _lost_media_file(cell: _Cell) -> str | None:
    """To an environment, `image` may be that of a container."""
    return _lost_media(cell) if not isinstance(cell.value, str) or MEDIA_FILE.search(cell.value) else None


def _lost_prompt(cell: _Cell) -> str | None:
    place, name, value, example = cell
    if not _LETTER.search(as_text(value)) and fold(name) != "input":  # a problem's or a user's number
        return None
    texts = [text for _, text in texts_in(value)] or [as_text(value)]
    remedy = f"To show it, put {{{name}}} into `prompt_template`."
    if isinstance(value, list):
        with suppress(ValueError):  # its start, up to the first reply, says whether a conversation is a copy
            start = takewhile(lambda message: message["role"] != "assistant", read_messages(place, value))
            texts = [message["content"] for message in start]
            is_replaced = fold(name) == "prompt"  # by a conversation in another column
            remedy = "Start the conversation with it." if is_replaced else f"Set `prompt_field: {name}`."
    prompt = Example(example.messages, values=example.values)  # in a reply, the text comes too late
    return "" if _shows(prompt, texts) else f"would not reach the model. {remedy}"


def _lost_question(cell: _Cell) -> str | None:
    """Beside text that has no prompt, a column of any name may be that prompt."""
    _, name, value, example = cell
    text = as_text(value).strip()
    is_pair = len(example.replies) == 2
    is_named = _TESTS.get(fold(name)) is _lost_prompt and _LETTER.search(text)
    is_sentence = text.endswith(("?", "\N{FULLWIDTH QUESTION MARK}")) or (is_pair and len(text.split()) > 2)
    if not (is_named or (is_sentence and isinstance(value, str))) or _shows(example, [text]):
        return ""
    likely = likely_column(example.row, "prompt_field") or ("..." if fold(name) in SYSTEM_COLUMNS else name)
    remedy = (
        f"To give it a prompt, set `prompt_field: {likely}`{'' if is_pair else ' and `completion_field`'}."
    )
    return f"would not reach the model: with no column 'prompt', the row is plain text. {remedy}"


def _lost_thought(cell: _Cell) -> str | None:
    _, name, value, example = cell
    if len(example.replies) != 1 or not isinstance(value, str) or len(value) < _SHORTEST_THOUGHT:
        return None
    return "" if _shows(example, [value]) else f"would not be trained on. Set `thinking_field: {name}`."


def _lost_reply(cell: _Cell) -> str | None:
    """A recipe that trains on a reply's column has chosen it, but a conversation may lack its last reply."""
    _, name, value, example = cell
    if not (example.is_whole or example.is_plain) or len(example.replies) != 1 or not isinstance(value, str):
        return None
    return "" if _shows(example, [value]) else f"would not be trained on. Set `completion_field: {name}`."


def _lost_calls(cell: _Cell) -> str | None:
    if len(cell.example.replies) != 1 or isinstance(cell.value, int | float):
        return None
    return "" if cell.example.calls() else "would not be trained on. Put it into the assistant's message."


def _lost_weight(cell: _Cell) -> str | None:
    if not cell.example.replies or as_text(cell.value).lower() in GOOD_LABELS:
        return None
    return "gives the row a weight or a mask, but rows count alike. To mask a turn, give it `weight: 0`."


def _lost_label(cell: _Cell) -> str | None:
    """A label that is neither good nor bad, or that is the reply itself, is one of a task's classes."""
    word = as_text(cell.value).strip().lower()
    if len(cell.example.replies) != 1 or cell.example.is_plain or word in GOOD_LABELS:
        return None
    if word not in BAD_LABELS or word == first_word(cell.example.answer):
        return ""
    return f"seems to mark the reply as bad. To leave such rows out, set `label_field: {cell.name}`."


_TESTS: dict[str, _Test] = {
    name: test
    for test, names in [
        (_lost_prompt, "prompt instruction instructions input inputs question query problem user human"),
        (_lost_prompt, "context contexts passage passages document documents article history chat_history"),
        (_lost_prompt, "problem_statement user_prompt user_message user_input starter_code"),
        (_lost_prompt, "system system_prompt sys_prompt developer developer_prompt developer_message"),
        (_lost_prompt, " ".join(CONVERSATION_COLUMNS)),
        (_lost_thought, "reasoning reasoning_content thinking thought thoughts rationale"),
        (_lost_thought, "cot complex_cot chain_of_thought reasoning_trace reasoning_steps thought_process"),
        (_lost_reply, "response output reply assistant"),
        (_lost_boxes, "objects"),
        (_lost_calls, "tool_calls function_call"),
        (_lost_weight, "weight sample_weight loss_weight loss_scale loss_mask"),
        (_lost_label, "label kto_tag correct is_correct desirable"),
    ]
    for name in names.split()
}


def first_word(reply: str | None) -> str:
    """Return a reply's first word in lower case, which in a task of classes is the class."""
    return "".join((reply or "").lower().split(maxsplit=1)[:1]).rstrip(".,!")


def _is_empty(value: Any) -> bool:
    if isinstance(value, list | dict):
        return all(map(_is_empty, value.values() if isinstance(value, dict) else value))
    return value is None or (isinstance(value, str | float) and not as_text(value).strip())


def _shows(example: Example, texts: list[str]) -> bool:
    """Whether each of the texts is somewhere in the example, white space apart."""
    turns = [turn for messages in (example.messages, *example.replies) for turn in messages]
    parts = [turn.get("reasoning_content", "") + turn["content"] for turn in turns]
    parts += example.values.values()
    whole = "".join("".join(parts).split())
    return all("".join(text.split()) in whole for text in texts)

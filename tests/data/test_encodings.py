# ruff: noqa: RUF001
from contextlib import suppress

import pytest

from forge_rl.data import files
from forge_rl.errors import SetupError

WESTERN = ["Café", "£5", "½", "3 × 4 ÷ 2", "it’s", "30°", "¿Cuántos?", "Größe", "è più", "naïve", "¼ ¾", "µm"]


def table(prompt, rows_before=0):
    return "prompt,answer\n" + "What is 3 + 4?,7\n" * rows_before + f"{prompt},1\n"


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_unicode_and_western_files_are_read_however_little_shows_the_encoding(read, write, caplog, encoding):
    for prompt in WESTERN:
        assert read(write(table(prompt).encode(encoding), "data.csv"))[0].text == prompt
    assert ("set `data.encoding`" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize("count", [3, 30])
@pytest.mark.parametrize(
    "form",
    ["@ × 1 =", "@ ÷ 2 =", "@² + @³ =", "¼ + ¾", "@½ + @¼", "£@ + £2", "@ à 9", "@ º 3", "você @", "@ m³"],
)
def test_windows_1252_with_signs_and_few_words(read, write, form, count):
    prompts = [form.replace("@", str(number)) for number in range(count)]
    text = "prompt,answer\n" + "".join(f"{prompt},1\n" for prompt in prompts)
    assert [prompt.text for prompt in read(write(text.encode("cp1252"), "data.csv"))] == prompts


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("chunk", range(60, 68))
def test_the_first_accent_may_come_late_and_across_a_chunks_end(read, write, monkeypatch, encoding, chunk):
    monkeypatch.setattr(files, "CHUNK", chunk)
    assert read(write(table("€€€ or £", 10).encode(encoding), "data.csv"))[-1].text == "€€€ or £"


@pytest.mark.parametrize(
    ("prompt", "encoding", "garbled"), [("pięć", "cp1250", "piêæ"), ("Сколько", "cp1251", "Ñêîëüêî")]
)
def test_a_guess_is_shown_with_the_key_that_corrects_it(load, write, caplog, prompt, encoding, garbled):
    load(write(table(prompt, 50).encode(encoding), "data.csv"))
    assert f"is read as cp1252, which gives '{garbled},1'" in caplog.text
    assert "set `data.encoding`" in caplog.text


@pytest.mark.parametrize(
    ("prompt", "encoding"),
    [
        ("pięć", "cp1250"),
        ("Größe", "cp850"),
        ("二たす三", "shift_jis"),
        ("é", "mac_roman"),
        ("Сколько", "cp1251"),
    ],
)
def test_the_recipe_may_name_the_encoding(read, write, caplog, prompt, encoding):
    csv = write(table(prompt, 50).encode(encoding), "data.csv")
    jsonl = write(f'{{"prompt": "{prompt}", "answer": 1}}'.encode(encoding))
    assert [read(path, encoding=encoding)[-1].text for path in (csv, jsonl)] == [prompt] * 2
    assert not caplog.text


@pytest.mark.parametrize(("encoding", "line"), [("utf-8", 4), ("ascii", 4), ("utf-16", 1)])
def test_a_named_encoding_that_does_not_fit_is_refused(load, write, encoding, line):
    with pytest.raises(SetupError, match=rf"data\.csv:{line}: .* not {encoding}\. .*`data\.encoding`"):
        load(write(table("é", 2).encode("cp1252"), "data.csv"), encoding=encoding)


@pytest.mark.parametrize(
    "prompt", ["Café", "What’s 3 × 2?", "Wie groß?", "Сколько", "一共有多少个苹果", "🙂"]
)
@pytest.mark.parametrize(("before", "after"), [(200, 0), (1, 0), (0, 200)])
def test_a_stray_byte_in_utf_8_is_pointed_out_and_can_be_found(load, write, caplog, prompt, before, after):
    row = f"{prompt},1\n".encode()
    path = write(b"prompt,answer\n" + row * before + b"caf\xe9,1\n" + row * after, "data.csv")
    with suppress(SetupError):  # Windows-1252 leaves five bytes undefined
        load(path)
    assert "is not UTF-8 throughout" in caplog.text
    with pytest.raises(SetupError, match=rf"data\.csv:{before + 2}: the encoding is mixed"):
        load(path, encoding="utf-8")


@pytest.mark.parametrize(
    ("prompt", "encoding"),
    [("二たす三はいくつですか。" * 3, "cp932"), ("一共有多少个苹果？请写出计算过程。" * 3, "gb18030")],
)
def test_a_code_page_may_hold_bytes_that_are_valid_utf_8_too(read, write, prompt, encoding):
    assert read(write(table(prompt).encode(encoding), "data.csv"))[0].text == prompt


def test_an_encoding_without_text_files_is_pointed_out(load, caplog):
    load(task="arithmetic", encoding="cp1250")
    assert "data.encoding has no effect" in caplog.text

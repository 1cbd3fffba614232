from datetime import datetime

import pytest

from forge_rl.errors import SetupError

CHAT = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ '>' if add_generation_prompt }}"


@pytest.fixture
def path(write):
    return write([{"prompt": "Hi", "answer": "1"}])


@pytest.mark.parametrize(
    ("adds", "template", "expected"),
    [
        ("<s> $A", None, "<s>Hi"),
        ("<s> $A </s>", None, "<s>Hi"),
        ("<s> $A", "{{ bos_token }}" + CHAT, "<s>[user]Hi>"),
        ("<s> $A", CHAT, "<s>[user]Hi>"),
        (None, "{{ bos_token }}" + CHAT, "<s>[user]Hi>"),
        (None, None, "Hi"),
        (None, CHAT, "[user]Hi>"),
    ],
)
def test_bos_comes_once_if_the_model_uses_it(read, path, byte_tokenizer, adds, template, expected):
    tokenizer = byte_tokenizer(adds, template)
    assert tokenizer.decode(read(path, tokenizer=tokenizer)[0].token_ids) == expected


@pytest.mark.parametrize(("template", "expected"), [(None, "Hi"), (CHAT, "[user]Hi>")])
def test_a_tokenizer_without_bos(read, path, byte_tokenizer, template, expected):
    tokenizer = byte_tokenizer(chat_template=template, bos_token=None)
    assert tokenizer.decode(read(path, tokenizer=tokenizer)[0].token_ids) == expected


def test_a_bos_written_in_the_prompt_is_not_doubled(read, path, byte_tokenizer):
    tokenizer = byte_tokenizer("<s> $A")
    (prompt,) = read(path, tokenizer=tokenizer, prompt_template="<s>{prompt}")
    assert tokenizer.decode(prompt.token_ids) == "<s>Hi"


def test_without_a_template_messages_are_joined(read, path, byte_tokenizer, caplog):
    (prompt,) = read(path, system_prompt="Be brief.")
    assert (byte_tokenizer().decode(prompt.token_ids), prompt.text) == ("Be brief.\n\nHi", "Hi")
    assert caplog.text.count("no chat template") == 1


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("{{ messages[-1].content }}", "leaves out"),
    ],
)
def test_a_template_that_cannot_take_a_system_prompt_is_an_error(load, path, byte_tokenizer, template, cause):
    with pytest.raises(SetupError, match=cause) as caught:
        load(path, tokenizer=byte_tokenizer(chat_template=template), system_prompt="Be brief.")
    assert caught.value.key == "data.system_prompt"


def test_a_real_chat_model_gets_the_ids_that_transformers_gives(read, path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    (prompt,) = read(path, tokenizer=tokenizer, system_prompt="Be brief.")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert list(prompt.token_ids) == expected


@pytest.mark.parametrize("format_", ["%d %b %Y", "%Y-%m-%d %H:%M", "%A, %B %-d: 100%%d"])
def test_a_template_that_reads_the_clock_gets_the_given_date(read, path, byte_tokenizer, format_):
    template = "{% if strftime_now is defined %}{{ strftime_now(format) + '|' }}{% endif %}" + CHAT
    tokenizer, now = byte_tokenizer(chat_template="\n" + template), datetime(2021, 3, 4, 5, 6)
    (prompt,) = read(path, tokenizer=tokenizer, now=now, chat_template_kwargs={"format": format_})
    assert tokenizer.decode(prompt.token_ids) == f"\n{now.strftime(format_)}|[user]Hi>"

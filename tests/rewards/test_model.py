import math
import random

import pytest
import torch
import transformers

from forge_rl.compilation import Compiler
from forge_rl.config import RewardConfig
from forge_rl.errors import SetupError
from forge_rl.records import Sample
from forge_rl.rewards.model import RewardModel, RewardModelSpec
from tests import tiny


def build(folder, compile=False, **args):
    compiler, spec = (
        Compiler(compile),
        RewardModelSpec.of(RewardConfig(model=folder, args=args), "rewards.0", 100),
    )
    return RewardModel(spec, tiny.CPU, torch.float32, compiler.scope("reward/it")), compiler


def sample(prompt, completion):
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
    return Sample(prompt=prompt, completion=completion, response=completion, messages=messages)


@torch.no_grad()
def alone(folder, text):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    return model(torch.tensor([tiny.tokenizer().encode(text)])).logits[0]


@pytest.mark.parametrize(("kind", "compile"), [("distilbert", True), ("qwen3", True), ("gpt2", False)])
def test_batches_of_a_few_shapes_give_each_text_its_own_score(kind, compile, tmp_path, aot_eager):
    folder, rng = tiny.save_classifier(tmp_path, kind), random.Random(0)
    model, compiler = build(folder, compile)
    lengths = [0, 61, 62, 63, 125, 126, 253, *rng.choices(range(254), k=12)]
    # "!" is token 0, which a model without a padding token must not take for padding.
    samples = [sample("Q:", "".join(rng.choices("ab!", k=length))) for length in lengths]
    expected = [alone(folder, each.prompt + each.completion).item() for each in samples]
    assert model.score(samples) == pytest.approx(expected, abs=1e-4)
    report = compiler.report()["reward/it"]
    assert (report["compiled"], report["graphs"], compiler.new_graphs()) == (compile, 2 * compile, 0)


def test_it_reads_the_conversation_through_its_own_template_or_the_completion_alone(tmp_path):
    folder = tiny.save_classifier(
        tmp_path, "qwen3", template="{% for m in messages %}[{{ m.content }}]{% endfor %}"
    )
    assert build(folder)[0].score([sample("a", "b")]) == pytest.approx(
        alone(folder, "[a][b]").tolist(), abs=1e-4
    )
    found = build(folder, text="completion")[0].score([sample("a", "b")])
    assert found == pytest.approx(alone(folder, "b").tolist(), abs=1e-4)


def test_a_label_gives_its_probability_and_max_tokens_keeps_the_end_of_a_text(tmp_path):
    folder = tiny.save_classifier(tmp_path, "distilbert", num_labels=3)
    (found,) = build(folder, label="LABEL_2", max_tokens=8)[0].score([sample("0123456789", "abc")])
    assert found == pytest.approx(alone(folder, "6789abc").softmax(0)[2].item(), abs=1e-4)
    for args in ({}, {"label": "good"}):
        with pytest.raises(SetupError, match=r"Set args.label to one of \['LABEL_0'"):
            build(folder, **args)


def test_by_default_a_text_that_the_model_cannot_read_whole_has_no_score(tmp_path, caplog):
    folder = tiny.save_classifier(tmp_path, "qwen3")
    long, short = build(folder)[0].score([sample("Q:", "a" * 300), sample("Q:", "a")])
    assert math.isnan(long)
    assert short == pytest.approx(alone(folder, "Q:a").item(), abs=1e-4)
    assert "a text has 302 tokens, and the model reads 255" in caplog.text


@pytest.mark.parametrize(("reply", "cause"), [("bad", "chat template cannot take"), ("\ud83d", "surrogates")])
def test_a_reply_that_cannot_be_tokenised_fails_alone(tmp_path, caplog, reply, cause):
    template = "{{ raise_exception('no') if messages[-1].content == 'bad' else messages[-1].content }}"
    folder = tiny.save_classifier(tmp_path, "qwen3", template=template)
    failed, scored = build(folder)[0].score([sample("Q:", reply), sample("Q:", "a")])
    assert math.isnan(failed)
    assert scored == pytest.approx(alone(folder, "a").item(), abs=1e-4)
    assert cause in caplog.text


def test_a_language_model_is_refused(folder_of):
    with pytest.raises(SetupError, match="not a sequence classifier"):
        build(folder_of())

"""Whole runs on a private Ray. Faults are injected by subclasses of the workers.

Two layouts round differently, so a draw within about 1e-6 of a token's boundary can part their rollouts.
Tests that compare layouts keep the learning rate low; the others compare runs in one layout, bit for bit.
"""

import errno
import gzip
import json
import os
import random
import signal
import time
from contextlib import chdir
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import ray
import torch

import forge_rl
from forge_rl.cluster import actors, build
from forge_rl.cluster.actors import GeneratorActor
from forge_rl.cluster.trainer_actor import TrainerActor
from forge_rl.errors import RunError, SetupError
from forge_rl.records import Group, Prompt
from forge_rl.runs.checkpoints import Checkpoints
from forge_rl.weights import transfer
from tests import families, streaming, tiny
from tests.features import RECIPES

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("private_ray", "aot_eager")]

EVAL = {"every": 2, "limit": 5, "sets": {"test": {"split": "test"}}}
LARGE_UPDATES = {"lr": 1e-2}
# With no generator, a run has one actor less to start.
SFT = {"algorithm": {"name": "sft"}, "rewards": [], "rollout": None}
SFT["data"] = {"task": None, "path": f"{RECIPES}/sums.csv"}
SLOW_VLLM = [pytest.mark.vllm, pytest.mark.slow]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def train(model, output, compile=False, **sections):
    sections = {"rewards": tiny.VARIED_REWARD, "cluster": {"timeout": 300.0}} | sections
    forge_rl.train(tiny.config(model, compile, output_dir=str(output), **sections))
    return lines(output / "metrics.jsonl"), [row for file in output.glob("rollouts/*") for row in lines(file)]


@pytest.fixture
def use(monkeypatch):
    return lambda worker: monkeypatch.setattr(build, worker.__base__.__name__, worker)


def first_time(marker):
    """True once, over all processes."""
    try:
        Path(marker).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def step_of(rank):
    """The step that a trainer's rank is about to make, by Adam's count, which a resumed run restores."""
    counts = [int(count) for name, count in rank.trainer.optimizer.state().items() if name.endswith(".step")]
    return 1 + max(counts, default=0)


def await_file(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline, f"{path.name} never came"
        time.sleep(0.02)


def test_a_cluster_run_with_a_lag_equals_the_run_in_one_process(folder_of, tmp_path, use):
    class Meeting(GeneratorActor):
        """Neither batch k + 1 nor step k can finish unless the other has begun."""

        def exchange(self, requests):
            self.held, released = getattr(self, "held", {}) | requests, {}
            for key, request in list(self.held.items()):
                (tmp_path / f"generating {request.priority - 1}").touch()
                if request.priority < 2 or (tmp_path / f"training {request.priority - 1}").exists():
                    released[key] = self.held.pop(key)
            time.sleep(0.01)
            return super().exchange(released)

    class Met(TrainerActor):
        def forward_backward(self, data, loss):
            step = step_of(self)
            (tmp_path / f"training {step}").touch()
            if step < 4:
                await_file(tmp_path / f"generating {step}")
            return super().forward_backward(data, loss)

    use(Meeting), use(Met)
    folder = folder_of(tie_word_embeddings=True)
    rollout = {"prompts_per_step": 3, "max_staleness": 1, "max_logprob_gap": None}
    sections = {"steps": 4, "eval": EVAL, "rollout": rollout, "trainer": {"lr": 1e-3}}
    sections |= {"algorithm": {"kl_coef": 0.1}, "data": {"prefill": "So"}}
    layout = {"trainer": {"shards": 2}, "generator": {"replicas": 2}}
    metrics, rollouts = train(folder, tmp_path / "cluster", True, cluster=layout, profile=True, **sections)
    for part, operation in ("trainer", b"AdamW.step"), ("generator", b"aten::cumsum"):
        assert operation in gzip.decompress((tmp_path / "cluster/profile" / f"{part}.json.gz").read_bytes())
    expected, same = train(folder, tmp_path / "alone", cluster=None, **sections)
    assert rollouts and rollouts == same
    assert [step["rollout/staleness"] for step in metrics[1:]] == [0, 1, 1, 1]
    for found, wanted in zip(metrics, expected, strict=True):
        assert found.keys() | {"tokens/padding_share"} == wanted.keys() | {"tokens/padding_share"}
        names = [name for name in wanted if not name.startswith(("time", "memory", "tokens/padding_share"))]
        assert [found[n] for n in names] == pytest.approx([wanted[n] for n in names], rel=1e-2, abs=1e-5)
    for part in ("model", "checkpoints/step_4"):
        found, wanted = (tiny.plain(tmp_path / run / part).state_dict() for run in ("cluster", "alone"))
        assert tiny.worst_relative_error(found, wanted) < 1e-4
    report = json.loads((tmp_path / "cluster" / "compile.json").read_text())
    assert {name: entry["compiled"] for name, entry in report.items()} == dict.fromkeys(
        ["generator", "trainer", "reference"], True
    )


@pytest.mark.slow
def test_a_checkpoint_goes_from_two_ranks_to_one_and_back(folder_of, tmp_path):
    def until(last):
        def after_step(self, progress, *args, original=Checkpoints.after_step):
            original(self, progress, *args)
            if progress.step == last:
                raise KeyboardInterrupt

        return patch.object(Checkpoints, "after_step", after_step)

    sections = {"trainer": {"lr": 1e-3}, "algorithm": {"kl_coef": 0.1}}
    sections |= {"rollout": {"max_staleness": 1, "max_logprob_gap": None}}
    for last, layout in (1, {"trainer": {"shards": 2}}), (2, None):
        with until(last), pytest.raises(KeyboardInterrupt):
            train(folder_of(), tmp_path / "moved", steps=4, cluster=layout, **sections)
    layout = {"trainer": {"shards": 2}}
    metrics, rollouts = train(folder_of(), tmp_path / "moved", steps=4, cluster=layout, **sections)
    expected, same = train(folder_of(), tmp_path / "alone", steps=4, cluster=None, **sections)
    assert rollouts == same
    assert [step["kl"] for step in metrics] == pytest.approx([step["kl"] for step in expected], rel=1e-2)
    found, wanted = (tiny.plain(tmp_path / run / "model").state_dict() for run in ("moved", "alone"))
    assert tiny.worst_relative_error(found, wanted) < 1e-4


@pytest.mark.parametrize("kind", ["qwen3", pytest.param("qwen3_moe", marks=pytest.mark.slow)])
def test_partial_episodes_go_on_beside_training_and_no_delay_changes_a_weight(kind, tmp_path, use):
    class Uneven(GeneratorActor):
        def exchange(self, requests):
            time.sleep(random.SystemRandom().uniform(0, 0.03))
            return super().exchange(requests)

    class Waiting(TrainerActor):
        """Step 2 cannot end unless an environment answers, and a reward is called, while it runs."""

        def forward_backward(self, data, loss):
            step = step_of(self)
            if step == 2:
                (tmp_path / "training").touch()
                await_file(tmp_path / "answered"), await_file(tmp_path / "scored")
            return super().forward_backward(data, loss)

    class Late(Uneven):
        def load_weights(self, weights, version):
            self.version = version
            super().load_weights(weights, version)

        def exchange(self, requests):
            if self.version == 1:
                await_file(tmp_path / "training")
            return super().exchange(requests)

    def weights(name, **changes):
        forge_rl.train(streaming.config(tmp_path, name, kind, **changes))
        return (tmp_path / name / "model/model.safetensors").read_bytes()

    with patch.object(build, "GeneratorActor", Late), patch.object(build, "TrainerActor", Waiting):
        first = weights("first", cluster={"generator": {"replicas": 2}, "timeout": 300.0})
    use(Uneven)
    assert weights("second", cluster={"timeout": 300.0}) == first


def gaps_by_version(run, source, samples):
    """For each replica's share of each batch, its gap to the exported weights of each step."""
    models = [tiny.plain(source), *map(tiny.plain, sorted((run / "exports").iterdir()))]
    for path in sorted(samples.glob("*.share")):
        groups = [
            Group(Prompt(tuple(prompt), ""), (tiny.completion(*rest),)) for prompt, *rest in lines(path)
        ]
        yield path.stem, groups, [tiny.sampler_gap(model, groups) for model in models]


@pytest.mark.parametrize(
    ("engine", "generator", "tied", "staleness", "colocate"),
    [
        pytest.param("torch", {"replicas": 2}, False, 0, False, marks=pytest.mark.slow),
        pytest.param("vllm", {"replicas": 2}, True, 1, False, marks=SLOW_VLLM),
        pytest.param("vllm", {"tensor_parallel": 2}, False, 0, False, marks=SLOW_VLLM),
        pytest.param("vllm", {"replicas": 2}, True, 0, True, marks=pytest.mark.vllm),
        pytest.param("vllm", {"tensor_parallel": 2}, False, 0, True, marks=SLOW_VLLM),
    ],
    ids=["torch-replicas", "vllm-replicas", "vllm-tensor", "vllm-colocated", "vllm-colocated-tensor"],
)
def test_every_replica_gets_every_update(
    engine, generator, tied, staleness, colocate, folder_of, tmp_path, use
):
    class Recording(GeneratorActor):
        def exchange(self, requests):
            self.asked, answers = getattr(self, "asked", {}) | requests, super().exchange(requests)
            for key, (tokens, *_) in answers.items():
                record = [list(each) for each in (self.asked[key].prompt, tokens.ids, tokens.logprobs)]
                with (tmp_path / f"{self.asked[key].priority} {os.getpid()}.share").open("a") as file:
                    print(json.dumps(record), file=file)
            return answers

    class SlowSync(TrainerActor):
        def send_weights(self, replicas, names):
            time.sleep(0.5)
            assert len(self._links) == 1 or "replicas" not in generator  # the ranks share the sending
            return super().send_weights(replicas, names)

    use(Recording), use(SlowSync)
    (tmp_path / "same.jsonl").write_text('{"prompt": "One prompt for all."}\n')
    source = folder_of(tie_word_embeddings=tied)
    metrics, _ = train(
        source,
        tmp_path / "run",
        steps=3,
        data={"task": None, "path": str(tmp_path / "same.jsonl")},
        rollout={"engine": engine, "group_size": 8, "max_staleness": staleness, "max_logprob_gap": None},
        trainer=LARGE_UPDATES,
        checkpoint={"export_every": 1},
        cluster={"trainer": {"shards": 2}, "generator": generator, "colocate": colocate},
    )
    assert staleness or max(step["rollout/logprob_gap"] for step in metrics) < 1e-4
    shares = list(gaps_by_version(tmp_path / "run", source, tmp_path))
    assert len(shares) == 3 * generator.get("replicas", 1)
    for name, _, gaps in shares:
        version = max(0, int(name[0]) - 1 - staleness)
        assert [gap < 1e-4 for gap in gaps] == [v == version for v in range(4)]
        assert sorted(gaps)[1] > 0.1
    samples = [tuple(c.tokens.ids) for _, groups, _ in shares for group in groups for c in group.completions]
    assert len(set(samples)) > 0.9 * len(samples)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "lora"), [("torch", None), pytest.param("vllm", {"rank": 4}, marks=pytest.mark.vllm)]
)
def test_a_run_with_split_experts_repeats_and_its_generator_follows(engine, lora, tmp_path):
    source = families.save(tmp_path / "source", "qwen3_moe", wide=True)
    layout = {"colocate": True, "trainer": {"shards": 2, "expert_parallel": 2, "offload": True}}
    sections = {"steps": 3, "rollout": {"engine": engine}, "trainer": LARGE_UPDATES | {"lora": lora}}
    runs = ["first", "second"] if engine == "torch" else ["first"]
    for run in runs:
        metrics, _ = train(source, tmp_path / run, cluster=layout, **sections)
        assert all(step["grad_norm"] and step["rollout/logprob_gap"] < 1e-4 for step in metrics)
    assert len({(tmp_path / run / "model/model.safetensors").read_bytes() for run in runs}) == 1
    before, after = (
        tiny.plain(each).model.layers[0].mlp.experts for each in (source, tmp_path / "first/model")
    )
    assert (after.down_proj - before.down_proj).flatten(1).abs().amax(1).min() > 1e-3


@pytest.mark.parametrize("compile", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_colocated_run_on_split_rows_equals_the_run_in_one_process(compile, folder_of, tmp_path, use):
    class Sleeping(GeneratorActor):
        def sleep(self):
            super().sleep()
            (tmp_path / f"asleep {os.getpid()}").touch()

        def load_weights(self, weights, version):
            assert weights.shared
            (tmp_path / f"asleep {os.getpid()}").unlink(missing_ok=True)
            super().load_weights(weights, version)

    class InTurn(TrainerActor):
        def forward_backward(self, data, loss):
            assert len(list(tmp_path.glob("asleep *"))) == 2
            assert ray.available_resources()["CPU"] == ray.cluster_resources()["CPU"] - 2
            return super().forward_backward(data, loss)

    use(Sleeping), use(InTurn)
    sections = {"steps": 3, "eval": EVAL, "trainer": {"lr": 1e-3}, "algorithm": {"kl_coef": 0.1}}
    sections["rollout"] = {"max_staleness": 2, "partial": True, "max_logprob_gap": None} if compile else {}
    layout = {"colocate": True, "trainer": {"context_parallel": 2, "offload": True}}
    metrics, rollouts = train(folder_of(), tmp_path / "cluster", compile, cluster=layout, **sections)
    expected, same = train(folder_of(), tmp_path / "alone", cluster=None, **sections)
    assert rollouts == same
    for found, wanted in zip(metrics[1:], expected[1:], strict=True):
        assert (found["grad_norm"], found["compile/new_graphs"]) == (
            pytest.approx(wanted["grad_norm"], rel=1e-4),
            0,
        )
    found, wanted = (tiny.plain(tmp_path / run / "model").state_dict() for run in ("cluster", "alone"))
    assert tiny.worst_relative_error(found, wanted) < 1e-4


@pytest.mark.parametrize("colocate", [False, True])
@pytest.mark.vllm
@pytest.mark.slow
def test_a_killed_vllm_replica_is_replaced(colocate, folder_of, tmp_path, use, capsys):
    class Dying(GeneratorActor):
        def exchange(self, requests):
            if any(request.priority == 2 for request in requests.values()) and first_time(tmp_path / "once"):
                os.kill(os.getpid(), signal.SIGKILL)
            return super().exchange(requests)

    use(Dying)
    sections = {"steps": 3, "trainer": LARGE_UPDATES, "rollout": {"engine": "vllm"}}
    metrics, _ = train(folder_of(), tmp_path / "run", cluster={"colocate": colocate}, **sections)
    assert capsys.readouterr().err.count("Restarting it") == 1
    assert [step["rollout/logprob_gap"] < 1e-4 for step in metrics] == [True] * 3


@pytest.mark.parametrize("colocate", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_generator_killed_while_it_samples_or_receives_is_replaced(
    colocate, folder_of, tmp_path, use, capsys
):
    class Dying(GeneratorActor):
        def exchange(self, requests):
            if any(request.priority == 2 for request in requests.values()) and first_time(
                tmp_path / "sampling"
            ):
                os.kill(os.getpid(), signal.SIGKILL)
            return super().exchange(requests)

        def load_weights(self, weights, version):
            def items():
                for name, tensor in weights.items():
                    if version == 3 and "layers.1" in name and first_time(tmp_path / "receiving"):
                        os.kill(os.getpid(), signal.SIGKILL)
                    yield name, tensor

            transfer.BUCKET_BYTES = 2**14
            super().load_weights(SimpleNamespace(keys=weights.keys, items=items), version)

    class SmallBuckets(TrainerActor):
        def send_weights(self, replicas, names):
            transfer.BUCKET_BYTES = 2**14
            return super().send_weights(replicas, names)

    use(Dying), use(SmallBuckets)
    sections = {"steps": 4, "trainer": LARGE_UPDATES, "cluster": {"colocate": colocate}}
    metrics, rollouts = train(folder_of(), tmp_path / "cluster", profile=True, **sections)
    assert [step["rollout/logprob_gap"] < 1e-4 for step in metrics] == [True] * 4
    assert [path.name for path in (tmp_path / "cluster" / "profile").iterdir()] == ["trainer.json.gz"]
    assert capsys.readouterr().err.count("Restarting it") == 2
    # In the same layout, since another would round differently, and that can change a draw.
    assert rollouts == train(folder_of(), tmp_path / "undisturbed", **sections)[1]
    assert "Restarting it" not in capsys.readouterr().err
    weights = (tiny.plain(tmp_path / run / "model").state_dict() for run in ("cluster", "undisturbed"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


STREAMING_AGENT = """
import json, openai

def run(episode):
    schema = {"name": "word", "schema": {"type": "string", "pattern": "^[a-z]{16}$"}}
    stream = openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key).chat.completions.create(
        model=episode.model,
        messages=episode.messages,
        response_format={"type": "json_schema", "json_schema": schema},
        stream=True,
    )
    pieces = [chunk.choices[0].delta.content for chunk in stream if chunk.choices[0].delta.content]
    return {"reward": json.loads("".join(pieces)) < "n", "pieces": len(pieces), "text": "".join(pieces)}
"""


def test_a_stream_under_a_schema_goes_on_from_what_was_sent_when_its_replica_dies(folder_of, tmp_path, use):
    class Dying(GeneratorActor):
        def exchange(self, requests):
            actors.EXCHANGE_SECONDS = 0.001
            lengths = [len(each.tokens) for each in self.progress().values()]
            if max(lengths, default=0) > 5 and first_time(tmp_path / "died"):
                os.kill(os.getpid(), signal.SIGKILL)
            if any(request.already_sampled for request in requests.values()):
                (tmp_path / "continued").touch()
            return super().exchange(requests)

    use(Dying)
    (tmp_path / "agent.py").write_text(STREAMING_AGENT)
    sections = {"episodes": {"agent": f"{tmp_path}/agent.py:run", "concurrency": 2}, "steps": 1}
    sections |= {"rewards": [{"builtin": "environment"}], "rollout": {"prompts_per_step": 1, "group_size": 2}}
    sections["cluster"] = {"timeout": 300.0, "trainer": {"context_parallel": 2}}
    (metrics,), rollouts = train(folder_of(), tmp_path / "run", data={"max_prompt_tokens": 104}, **sections)
    assert (tmp_path / "continued").exists()
    assert metrics["rollout/logprob_gap"] < 1e-4  # so every rank has applied the grammar's masks
    assert (metrics["episodes/failed"], metrics["tokens/completion"]) == (0, 2 * 16)
    assert metrics["agent/pieces"] > 3
    assert all(json.dumps(row).count(json.dumps(row["completion"])) > 1 for row in rollouts)


@pytest.mark.slow
def test_a_replica_that_is_replaced_after_an_update_names_the_weights_that_it_got(folder_of, tmp_path, use):
    class Dying(GeneratorActor):
        def exchange(self, requests):
            if any(request.priority == 3 for request in requests.values()) and first_time(tmp_path / "once"):
                os.kill(os.getpid(), signal.SIGKILL)
            return super().exchange(requests)

    use(Dying)
    rollout = {"max_staleness": 1, "max_logprob_gap": None}
    metrics, _ = train(folder_of(), tmp_path / "run", steps=3, trainer=LARGE_UPDATES, rollout=rollout)
    assert [step["rollout/staleness"] for step in metrics] == [0, 1, 0]
    assert [step["rollout/logprob_gap"] < 1e-4 for step in metrics] == [True, False, True]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_with_lora_only_a_new_replica_gets_the_whole_model(engine, folder_of, tmp_path, use):
    class Dying(GeneratorActor):
        def lacking(self, changed):
            if self.generator._version == 1 and first_time(tmp_path / "died"):
                os.kill(os.getpid(), signal.SIGKILL)
            return super().lacking(changed)

        def load_weights(self, weights, version):
            with (tmp_path / "sent").open("a") as file:
                print(len(weights.keys()), file=file)
            super().load_weights(weights, version)

    use(Dying)
    trainer = {"lr": 0.1, "lora": {"rank": 4, "targets": ["q_proj"]}}
    sections = {"rollout": {"engine": engine}, "cluster": {"trainer": {"shards": 2}, "timeout": 300.0}}
    metrics, _ = train(folder_of(), tmp_path / "run", steps=4, trainer=trainer, **sections)
    assert all(step["grad_norm"] > 0 and step["rollout/logprob_gap"] < 1e-4 for step in metrics)
    part = 6 if engine == "vllm" else 2  # in each of two blocks, vLLM fuses two more with it
    assert lines(tmp_path / "sent") == [25, part, 25, part, part]


@pytest.mark.slow
def test_a_senders_error_is_shown_and_a_withheld_tensor_ends_the_run(folder_of, tmp_path, use, capsys):
    class Unplugged(TrainerActor):
        def send_weights(self, replicas, names):
            if self._links and first_time(tmp_path / "unplugged"):
                self._links[0].error = "the cable is out"
            return super().send_weights(replicas, names)

    class Withholding(GeneratorActor):
        def load_weights(self, weights, version):
            manifest = weights.manifest[:-1] if version else weights.manifest
            super().load_weights(replace(weights, manifest=manifest), version)

    use(Unplugged), use(Withholding)
    with pytest.raises(RunError, match=r"lacks or adds 1 tensors, such as lm_head\.weight"):
        train(folder_of(), tmp_path / "run", steps=2, cluster={"trainer": {"shards": 2}})
    assert "sending it weights failed: the cable is out" in capsys.readouterr().err


@pytest.mark.slow
def test_a_worker_without_a_compiler_is_refused_before_it_loads(folder_of, tmp_path, use, monkeypatch):
    class NoCompiler(TrainerActor):
        def build(self, *args):
            if torch.distributed.get_rank() == 1:
                os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / "empty")
                import_module("torch._inductor.config").cpp.cxx = ("/missing",)
            return super().build(*args)

    use(NoCompiler)
    monkeypatch.setattr("forge_rl.compilation.BACKEND", "inductor")
    with pytest.raises(SetupError, match=r"(?s)preflight.*C\+\+ compiler.*compile=false"):
        train(folder_of(), tmp_path / "run", True, cluster={"trainer": {"shards": 2}})


def test_a_lost_worker_restarts_the_run_and_a_raised_error_does_not(folder_of, tmp_path, use, capsys):
    class Failing(TrainerActor):
        def forward_backward(self, data, loss):
            step = step_of(self)
            if torch.distributed.get_rank() == 1 and step == 4:
                await_file(next(tmp_path.glob("runs/*/*")) / "checkpoints/step_2")
                if first_time(tmp_path / "killed"):
                    os.kill(os.getpid(), signal.SIGKILL)
            if torch.distributed.get_rank() == 1 and step == 5:
                raise ZeroDivisionError("its own error")
            return super().forward_backward(data, loss)

    use(Failing)
    sections = {"steps": 5, "checkpoint": {"every": 2}, "trainer": {"lr": 1e-3}} | SFT
    with chdir(tmp_path), pytest.raises(RunError, match=r"(?s)Trainer worker 1 failed.*Error: its own error"):
        forge_rl.train(tiny.config(folder_of(), cluster={"trainer": {"shards": 2}}, **sections))
    shown, (run,) = capsys.readouterr().err, tmp_path.glob("runs/*/*")
    assert (shown.count("Restarting"), "Trainer worker 1 died" in shown) == (1, True)
    assert "Restarting (1 of 3) from the checkpoint of step 2. That repeats 1 step." in shown
    forge_rl.train(tiny.config(folder_of(), output_dir=str(run), **sections))  # in one process
    alone = forge_rl.train(tiny.config(folder_of(), output_dir=str(tmp_path / "alone"), **sections)).folder
    assert [step["step"] for step in lines(run / "metrics.jsonl")] == [1, 2, 3, 4, 5]
    assert (
        tiny.worst_relative_error(*(tiny.plain(each / "model").state_dict() for each in (run, alone))) < 1e-4
    )


@pytest.mark.slow
def test_a_worker_that_keeps_dying_ends_the_run(folder_of, tmp_path, use, capsys):
    class Dying(TrainerActor):
        def hardware(self):
            os.kill(os.getpid(), signal.SIGKILL)

    use(Dying)
    with pytest.raises(RunError, match=r"(?s)Trainer worker 0 died.*Giving up after 1 restart with no new"):
        train(folder_of(), tmp_path / "run", cluster={"max_restarts": 1})
    assert capsys.readouterr().err.count("Restarting") == 1


def test_a_ranks_failed_write_is_reported_and_other_nodes_go_through_the_driver(
    folder_of, tmp_path, use, capsys
):
    class Troubled(TrainerActor):
        def write_shards(self, folder, stage, *args):
            if (
                stage.__name__ == "write_optimizer"
                and torch.distributed.get_rank()
                and "step_2" in folder.name
            ):
                await_file(tmp_path / "step 3")
                with patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
                    return super().write_shards(folder, stage, *args)
            return super().write_shards(folder, stage, *args)

        def forward_backward(self, data, loss):
            step = step_of(self)
            (tmp_path / f"step {step}").touch()
            return super().forward_backward(data, loss)

        def sees(self, folder, checksums):
            elsewhere = torch.distributed.get_rank() == 1 and "step_3" in str(folder)
            return super().sees(folder, {name: crc + elsewhere for name, crc in checksums.items()})

    use(Troubled)
    sections = {"steps": 4, "checkpoint": {"every": 1, "keep": 1}, "cluster": {"trainer": {"shards": 2}}}
    sections |= SFT
    with pytest.raises(RunError, match="No space left on device"):
        train(folder_of(), tmp_path / "run", **sections)
    # The error came to light after step 3, which was then saved beside the last good one.
    saved = {path.name: (path / "optimizer").is_dir() for path in (tmp_path / "run/checkpoints").iterdir()}
    assert saved == {"step_1": True, "step_3": False}
    assert capsys.readouterr().err.count("pass through the driver") == 1
    metrics, _ = train(folder_of(), tmp_path / "run", **sections | {"cluster": None})
    assert [step["step"] for step in metrics] == [1, 2, 3, 4]


def test_workers_that_cannot_connect_are_refused_before_any_weights_load(
    folder_of, tmp_path, use, monkeypatch
):
    class Unreachable(TrainerActor):
        def join(self, *args):
            time.sleep(3600)

        def build(self, *args):
            (tmp_path / "built").touch()

    use(Unreachable)
    monkeypatch.setattr("forge_rl.cluster.trainer.CONNECT_PATIENCE", 1.0)
    with pytest.raises(SetupError, match=r"(?s)cannot connect to each other.*after 1 s.*NCCL_SOCKET_IFNAME"):
        train(folder_of(), tmp_path / "run", **SFT)
    assert not (tmp_path / "built").exists()


def test_every_group_filtered_and_then_a_worker_that_hangs(folder_of, tmp_path, use, monkeypatch):
    class Hanging(TrainerActor):
        def worker_stats(self):
            self.calls = getattr(self, "calls", 0) + 1
            time.sleep(3600 * (self.calls == 3))
            return super().worker_stats()

    def impatient(self, original=build.Cluster.worker_stats):
        if self.version == 3:
            self._ranks._timeout = 1
        return original(self)

    use(Hanging)
    monkeypatch.setattr(build.Cluster, "worker_stats", impatient)
    (tmp_path / "reward.py").write_text("def nothing(sample):\n    return None\n")
    with pytest.raises(RunError, match=r"No answer from the trainer in 1 s.*cluster\.timeout"):
        train(folder_of(), tmp_path / "run", steps=3, rewards=[{"function": f"{tmp_path}/reward.py:nothing"}])
    assert [step["grad_norm"] for step in lines(tmp_path / "run" / "metrics.jsonl")] == [0, 0]


def test_a_cluster_too_small_is_refused_with_both_numbers(folder_of, tmp_path):
    there = int(ray.cluster_resources()["CPU"])
    with pytest.raises(
        SetupError, match=rf"needs 1025 CPUs \(1024 to train and 1 to generate\).* has {there},"
    ):
        train(folder_of(), tmp_path, cluster={"trainer": {"shards": 1024}})
    with pytest.raises(SetupError, match=r"needs 2 GPUs .* has 0,"):
        train(folder_of(), tmp_path, device="cuda", cluster={"address": "auto"})
    assert not list(tmp_path.iterdir())


def test_devices_that_are_in_use_are_not_awaited_for_ever(folder_of, tmp_path):
    busy = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"] - 1}])
    try:
        assert busy.wait(60)
        with pytest.raises(SetupError, match=r"needs 2 CPUs, and only \d+ are free"):
            train(folder_of(), tmp_path, cluster={"timeout": 1.0})
    finally:
        ray.util.remove_placement_group(busy)

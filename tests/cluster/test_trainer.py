"""Trainer workers against one eager process, on one recorded batch."""

import json
import os
from dataclasses import replace
from importlib import import_module
from unittest.mock import Mock, patch

import peft
import pytest
import ray
import torch
from safetensors.torch import load_file, save_file

from forge_rl.algorithms.datum import rollout_data
from forge_rl.blueprint import Blueprint
from forge_rl.cluster.trainer import RemoteTrainer, TrainerRanks
from forge_rl.cluster.trainer_actor import TrainerActor, actor_class
from forge_rl.compilation import Compiler
from forge_rl.errors import SetupError
from forge_rl.models.weights import full_tensor, local_tensor
from forge_rl.recipe import resolve
from forge_rl.records import Prompt, RenderedPrompt
from forge_rl.system.hardware import Hardware
from forge_rl.training import expert_parallel
from forge_rl.weights import transfer
from forge_rl.weights.loading import allocate
from forge_rl.weights.saving import FILE_BYTES
from tests import families, tiny
from tests.mapped import MappedReads

pytestmark = pytest.mark.cluster

LAYOUTS = {
    "shards": {"shards": 2},
    "replicas": {"replicas": 2},
    "tensor": {"tensor_parallel": 2},
    "shards_x_tensor": {"shards": 2, "tensor_parallel": 2},
    "replicas_x_shards": {"replicas": 2, "shards": 2},
    "replicas_x_tensor": {"replicas": 2, "tensor_parallel": 2},
    "context": {"context_parallel": 2},
    "context_of_4": {"context_parallel": 4},  # more than the KV heads
    "shards_x_context": {"shards": 2, "context_parallel": 2},
    "context_x_tensor": {"context_parallel": 2, "tensor_parallel": 2},
    "replicas_x_context": {"replicas": 2, "context_parallel": 2},
    "gathered": {"shards": 2, "gathered_blocks": 1},
    "experts": {"shards": 2, "expert_parallel": 2},
    "experts_of_4": {"shards": 4, "expert_parallel": 4},
    "shards_x_experts": {"shards": 4, "expert_parallel": 2, "gathered_blocks": 1},
    "replicas_x_experts": {"replicas": 2, "shards": 2, "expert_parallel": 2},
    "context_x_experts": {"shards": 2, "context_parallel": 2, "expert_parallel": 4},
}
BATCH = tiny.groups(count=7, size=8, seed=1)


class Inspected(TrainerActor):
    def __init__(self, device, cache):
        from torch._dynamo.backends.common import aot_autograd
        from torch._functorch.partitioners import min_cut_rematerialization_partition as as_in_inductor

        super().__init__(device)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        self.operations = set()
        self.shorter = ()

        def record(graph, _):
            self.operations |= {str(node.target) for node in graph.graph.nodes if node.op == "call_function"}
            return torch._functorch.aot_autograd.make_boxed_func(graph)

        def record_backward(graph, inputs):
            # A recomputed router may choose other experts than those for which forward made room.
            assert not any("plan_exchange" in str(node.target) for node in graph.graph.nodes)
            return record(graph, inputs)

        backend = aot_autograd(fw_compiler=record, bw_compiler=record_backward, partition_fn=as_in_inductor)
        torch._dynamo.register_backend(lambda graph, inputs: backend(graph, inputs), name="recording")

    def reset(self):
        self.operations.clear()

    def compiled_operations(self):
        return self.operations

    def rows(self, groups):
        return sum(not batch.is_blank for batch in tiny.rows(self.trainer, groups))

    def gradients(self, groups, drop_row=False):
        trainer = self.trainer
        if drop_row:
            batches = tiny.rows(trainer, groups)
            if trainer.layout.rank == 0:
                batches[-1].columns["weights"] *= 0
            trainer.backward(batches, trainer.loss)
        else:
            trainer.forward_backward(tiny.data(trainer, groups), trainer.loss)
        found = {name: full_tensor(p.grad).clone() for name, p in trainer.optimizer.master.items()}
        trainer.optimizer.zero_grad()
        return {name: gradient.numpy() for name, gradient in found.items()}

    def build(self, *args):
        """Also notes the most parameters that were ever allocated at once."""
        self.allocated = []

        def noting(model, device):
            allocate(model, device)
            self.allocated.append(sum(getattr(p, "_local_tensor", p).numel() for p in model.parameters()))

        shorter = patch("forge_rl.training.worker.shorter_rows", return_value=self.shorter)
        self.shorter = ()
        with patch("forge_rl.weights.loading.allocate", noting), shorter:
            report, self.manifest = super().build(*args)
        return report, self.manifest

    def build_next_with_shorter_rows(self, lengths):
        self.shorter = lengths

    def row_lengths(self, groups):
        return [len(batch.row.tokens) for batch in tiny.rows(self.trainer, groups)]

    def pairs_received(self, groups):
        with patch.object(expert_parallel, "dispatch", wraps=expert_parallel.dispatch) as dispatch:
            self.trainer.forward(rollout_data(groups))
        return sum(len(call.args[2].pairs) - 1 for call in dispatch.call_args_list)

    def received_weights(self):
        """What a generator makes of this rank's stream, and the shapes in which that was sent."""
        names = set(self._dtypes)
        with patch.object(transfer, "send") as send:
            self.send_weights([], names)
        pieces = [piece for _, piece in send.call_args.args[0]]
        incoming = transfer.Incoming([], False, 1, "cpu", 0, self.manifest)
        with patch.object(transfer.Incoming, "_pieces", return_value=iter(pieces)):
            weights = {name: tensor.float().numpy() for name, tensor in incoming.items()}
        return weights, [tuple(piece.shape) for piece in pieces]

    def use_files_of(self, size):
        for module in ("saving", "shards"):
            import_module(f"forge_rl.weights.{module}").FILE_BYTES = size

    def begin_load(self, folder):
        self.reads = MappedReads()
        super().begin_load(folder)

    def load_next(self):
        with self.reads:
            return super().load_next()

    def bytes_read_and_held(self):
        state = self.trainer.optimizer.master | self.trainer.optimizer.state()
        return self.reads.bytes, sum(local_tensor(tensor).nbytes for tensor in state.values())

    def begin_save_model(self, folder):
        self.written = 0
        super().begin_save_model(folder)

    def save_next(self, folder):
        with patch("forge_rl.weights.saving.save_file", wraps=save_file) as saving:
            file = super().save_next(folder)
        self.written += sum(call.args[1].stat().st_size for call in saving.call_args_list)
        return file

    def bytes_written(self):
        return self.written

    def most_allocated(self):
        return max(self.allocated)

    def parameters_held(self):
        models = [model.root for model in self.trainer.models.values()]
        return [sum(p.to_local().numel() for p in model.parameters()) for model in models]


@pytest.fixture(scope="module")
def workers(private_ray, tmp_path_factory):
    """Connected workers, by their number. They share one compile cache, which starts empty."""
    groups, cache = {}, str(tmp_path_factory.mktemp("inductor"))

    def get(count):
        if count not in groups:
            actors = [actor_class(Inspected).remote(tiny.CPU, cache) for _ in range(count)]
            groups[count] = TrainerRanks(actors, timeout=300)
            groups[count].connect()
        return groups[count]

    return get


@pytest.fixture
def build(workers, monkeypatch):
    def build(folder, layout, backend="recording", compile=True, algorithm=None, **trainer):
        """The workers, and one eager process with the same settings."""
        monkeypatch.setattr("forge_rl.compilation.BACKEND", backend or "aot_eager")
        sections = {"trainer": {"lr": 1e-3, "max_grad_norm": 0.1} | trainer}
        sections["algorithm"] = {"kl_coef": 0.1} | (algorithm or {})
        frozen = "reference"
        if "teacher" in sections["algorithm"]:
            frozen = "teacher"
            sections |= {"algorithm": algorithm, "rewards": []}
        config = tiny.config(folder, compile, cluster={"trainer": LAYOUTS[layout]}, **sections)
        ranks = workers(config.cluster.trainer.workers)
        ranks.ask_all(Inspected.reset)
        blueprint = Blueprint.of(resolve(config), 40, "torch", Hardware.of(tiny.CPU))
        for report, _ in ranks.ask_all(Inspected.build, blueprint, Compiler(compile)):
            assert (report["trainer"]["compiled"], report[frozen]["compiled"]) == (compile, compile)
        monkeypatch.setattr("forge_rl.compilation.BACKEND", "aot_eager")
        alone = tiny.build(folder, trainer.get("precision") == "fp8", **sections)[1]
        remote = RemoteTrainer(ranks, blueprint)
        remote.config, remote.loss = alone.config, alone.loss  # for `tiny.step`
        return remote, alone

    return build


def ask(remote, method, *args):
    return remote.ranks.ask_all(getattr(Inspected, method), *args)


def gradient_error(remote, alone, groups=BATCH, drop_row=False):
    """The worst over parameters and workers."""
    expected = tiny.gradients(alone, groups)
    alone.optimizer.zero_grad()
    found = ask(remote, "gradients", groups, drop_row)
    return max(tiny.worst_relative_error({n: torch.tensor(g) for n, g in f.items()}, expected) for f in found)


def assert_three_steps_agree(remote, alone):
    before = {name: weight.clone() for name, weight in alone.master_weights()}
    for _ in range(3):
        expected = tiny.step(alone, BATCH)
        padding = {"tokens/padding_share": 0}  # it depends on which rows come last
        assert tiny.step(remote, BATCH) | padding == pytest.approx(expected | padding, rel=1e-2, abs=1e-6)
        assert expected["grad_norm"] > 0.1  # so it was clipped
    found, expected = ({n: w - before[n] for n, w in t.master_weights()} for t in (remote, alone))
    assert tiny.worst_relative_error(found, expected) < 1e-2
    assert not any(worker_stats["compile/new_graphs"] for worker_stats in ask(remote, "worker_stats"))


def cases():
    for layout in list(LAYOUTS)[:4]:
        for tied in (False, True):
            for checkpointing in (False, True):
                case, name = (
                    (layout, tied, checkpointing),
                    layout + "-tied" * tied + "-checkpointed" * checkpointing,
                )
                marks = [pytest.mark.slow] * (checkpointing != tied or (layout != "shards" and not tied))
                yield pytest.param(*case, "recording", marks=marks, id=name)
                yield pytest.param(*case, "inductor", marks=pytest.mark.slow, id=f"{name}-inductor")
    for layout in list(LAYOUTS)[4:6]:
        yield pytest.param(layout, True, False, "recording", marks=pytest.mark.slow, id=layout)


@pytest.mark.parametrize(("layout", "tied", "checkpointing", "backend"), list(cases()))
def test_workers_equal_one_process(layout, tied, checkpointing, backend, build, folder_of):
    folder = folder_of(tie_word_embeddings=tied)
    remote, alone = build(folder, layout, backend, activation_checkpointing=checkpointing)
    rows = ask(remote, "rows", BATCH)
    assert min(rows) >= 3 or layout == "replicas_x_shards"
    assert len(set(rows)) > 1 or layout == "tensor"
    assert gradient_error(remote, alone) < 1e-4
    assert gradient_error(remote, alone, drop_row=True) > 1e-2
    assert_three_steps_agree(remote, alone)
    if backend == "recording":
        operations = set().union(*ask(remote, "compiled_operations"))
        collectives = {name.split(".")[1] for name in operations if "c10d" in name or "fsdp" in name}
        assert "aten.mm.default" in operations
        assert collectives - {"wait_tensor"} == ({"all_reduce"} if "tensor" in layout else set())


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("layout", "backend", "settings"),
    [
        ("context", "recording", {"activation_checkpointing": True}),
        # This loss reads whole sequences, which lie across the ranks.
        ("context", None, {"algorithm": {"name": "gspo", "entropy_coef": 0.1}}),
        ("context_of_4", None, {}),
        slow("context_x_tensor", "recording", {}),
        slow("shards_x_context", "recording", {}),
        slow("replicas_x_context", None, {}),
        slow("context", "inductor", {}),
        slow("context_x_tensor", "inductor", {"activation_checkpointing": True}),
    ],
    ids=str,
)
def test_workers_that_split_each_row_equal_one_process(layout, backend, settings, build, folder_of):
    remote, alone = build(folder_of(tie_word_embeddings=True), layout, backend, bool(backend), **settings)
    assert gradient_error(remote, alone) < 1e-4
    assert gradient_error(remote, alone, tiny.groups(count=1, size=1)) < 1e-4  # a part is all padding
    assert_three_steps_agree(remote, alone)
    if backend == "recording":
        assert any("all_to_all" in name for name in ask(remote, "compiled_operations")[0])
    if "tensor" not in layout and "replicas" not in layout:
        total = sum(parameter.numel() for parameter in alone.policy.parameters())
        assert ask(remote, "parameters_held")[0] == [total // len(remote.ranks.actors)] * 2


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "gpt_oss"])
def test_positions_windows_and_sinks_hold_in_split_rows(kind, build, folder_of):
    assert gradient_error(*build(folder_of(kind), "context", compile=False)) < 1e-4


@pytest.mark.parametrize(
    ("kind", "layout"), [("qwen3", "context"), slow("qwen3", "tensor"), slow("qwen3_moe", "shards")]
)
def test_adapters_train_in_compiled_parts(kind, layout, build, folder_of):
    remote, alone = build(folder_of(kind), layout, lora={"rank": 2})
    tiny.step(remote, BATCH), tiny.step(alone, BATCH)  # until the first update, half of each has no gradient
    assert gradient_error(remote, alone) < 1e-4


@pytest.mark.parametrize("layout", ["gathered", "tensor"])
def test_an_adapter_is_trained_further_against_its_start(layout, build, folder_of, tmp_path):
    base = tiny.plain(folder_of(tie_word_embeddings=True))
    settings = peft.LoraConfig(r=2, target_modules="all-linear", trainable_token_indices=[9, 3, 40])
    adapted = peft.get_peft_model(base, settings)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.05)
    adapted.save_pretrained(tmp_path)
    remote, alone = build(tmp_path, layout, compile=False, lora={"rank": 2, "alpha": 8.0})
    assert_three_steps_agree(remote, alone)
    start = [tiny.solo_logprobs(adapted, g.prompt, c).detach() for g in BATCH[:1] for c in g.completions]
    reference = remote.forward(rollout_data(BATCH[:1]), "reference")
    torch.testing.assert_close(torch.tensor(reference), torch.cat(start), atol=1e-3, rtol=0)
    assert any("token_adapter" in name for name, _ in remote.master_weights())


def test_a_model_with_its_own_attention_is_refused_split_rows(build, folder_of):
    with pytest.raises(SetupError, match=r"bloom model keeps its own attention|cannot be split"):
        build(folder_of("bloom"), "context", compile=False)


def assert_ranks_read_their_own_parts(remote, alone, folder):
    with patch.object(remote, "restore", side_effect=AssertionError("It passed through the driver.")):
        remote.load(folder)
    alone.load(folder)
    assert all(read == held for read, held in ask(remote, "bytes_read_and_held"))
    found, expected = (dict(each.master_weights()) | dict(each.optimizer_state()) for each in (remote, alone))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "layouts",
    [
        ("shards", "tensor"),
        ("experts", "shards"),
        slow(("shards", "shards_x_experts", "experts", "experts_of_4", "replicas_x_experts")),
        slow(("shards", "shards_x_tensor", "replicas", "context_x_tensor", "tensor", "context_of_4")),
    ],
    ids="-".join,
)
def test_a_checkpoint_that_ranks_wrote_resumes_on_every_layout(layouts, build, folder_of, tmp_path):
    """Each layout reads what the one before has written. The vocabulary divides unevenly."""
    kind = ["qwen3_moe"] if "experts" in layouts else []
    source, before = folder_of(*kind, tie_word_embeddings=True, vocab_size=323), None
    for layout in layouts:
        remote, alone = build(source, layout, compile=False)
        folder = tmp_path / layout
        if before:
            assert_ranks_read_their_own_parts(remote, alone, before)
        assert tiny.step(remote, BATCH[:2])["grad_norm"] == pytest.approx(
            tiny.step(alone, BATCH[:2])["grad_norm"], rel=1e-4
        )
        held = dict(remote.master_weights()) | dict(remote.optimizer_state())
        folder.mkdir()
        write, is_from_copy = remote._begin_save(folder)
        tiny.step(remote, BATCH[:2])  # which the copy must not see
        sums = write()
        assert is_from_copy and set(sums) == {
            str(p.relative_to(folder)) for p in folder.rglob("*.safetensors")
        }
        assert sum(path.stat().st_size for path in folder.rglob("*.*")) < 1.1 * sum(
            t.nbytes for t in held.values()
        )
        torch.testing.assert_close(dict(alone.read_state(folder)), held, rtol=0, atol=0)
        assert torch.equal(tiny.plain(folder).lm_head.weight, held["model.embed_tokens.weight"])
        before = folder


@pytest.mark.parametrize(
    ("family", "layout", "settings"),
    [
        ("qwen3_moe", "shards", {"precision": "bf16", "optimizer": {"name": "adamw_8bit"}}),
        (None, "shards_x_tensor", {"precision": "bf16", "lora": {"rank": 2}}),
        slow("qwen3_5_moe", "shards", {"precision": "fp16"}),
        slow("qwen3_moe", "shards_x_experts", {"precision": "bf16", "optimizer": {"name": "adamw_8bit"}}),
        slow("qwen3_5_moe", "experts", {"precision": "fp16"}),
        slow("gpt_oss", "experts", {"precision": "bf16", "lora": {"rank": 2, "base": "nf4"}}),
        slow("gpt_oss", "shards", {"precision": "bf16", "lora": {"expert_rank": 3, "base": "nf4"}}),
        slow(None, "shards", {"precision": "bf16", "lora": {"rank": 2, "base": "nf4"}}),
    ],
    ids=str,
)
def test_ranks_resume_one_process_and_write_the_model_that_it_writes(
    family, layout, settings, build, folder_of, tmp_path
):
    source = families.save(tmp_path / "source", family) if family else folder_of()
    remote, alone = build(source, layout, compile=False, **settings)
    tiny.step(alone, BATCH[:2])
    (tmp_path / "checkpoint").mkdir()
    alone.save(tmp_path / "checkpoint").result()
    assert_ranks_read_their_own_parts(remote, alone, tmp_path / "checkpoint")

    alone.save_model(tmp_path / "alone")
    ask(remote, "use_files_of", 2**13)
    with patch.object(remote, "_fetch", side_effect=AssertionError("It passed through the driver.")):
        remote.save_model(tmp_path / "ranks")
    ask(remote, "use_files_of", FILE_BYTES)
    written = ask(remote, "bytes_written")
    assert sum(written) == sum(path.stat().st_size for path in tmp_path.glob("ranks/*.safetensors"))
    assert min(written) > sum(written) / len(written) / 3
    found, expected = (
        {
            name: each
            for path in tmp_path.glob(f"{side}/*.safetensors")
            for name, each in load_file(path).items()
        }
        for side in ("ranks", "alone")
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    torch.testing.assert_close(*(tiny.plain(tmp_path / side).state_dict() for side in ("ranks", "alone")))


@pytest.mark.slow
@pytest.mark.vllm
def test_vllm_serves_the_model_that_ranks_wrote(build, tmp_path):
    import vllm

    source, folder = families.save(tmp_path / "source", "qwen3_5_moe", wide=True), tmp_path / "model"
    remote, _ = build(source, "shards", compile=False, precision="bf16", lr=0.03)
    tiny.step(remote, BATCH[:1])
    ask(remote, "use_files_of", 2**17)
    remote.save_model(folder)
    ask(remote, "use_files_of", FILE_BYTES)
    assert len(list(folder.glob("*.safetensors"))) > 2

    small = {"max_model_len": 64, "max_num_seqs": 2, "kv_cache_memory_bytes": 2**26}
    small |= {"gpu_memory_utilization": 0.05, "enforce_eager": True, "language_model_only": True}
    with patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_OMP_THREADS_BIND="nobind"):
        llm = vllm.LLM(str(folder), distributed_executor_backend="uni", **small)
    prompt = BATCH[0].prompt
    settings = vllm.SamplingParams(seed=0, min_tokens=24, max_tokens=24, logprobs=0)
    (output,) = llm.generate({"prompt_token_ids": list(prompt.token_ids)}, settings)[0].outputs
    llm.llm_engine.engine_core.shutdown()
    logprobs = [each[token].logprob for token, each in zip(output.token_ids, output.logprobs, strict=True)]
    served = tiny.group(prompt, (tiny.completion(output.token_ids, logprobs),), [1.0])
    assert abs(remote.forward(rollout_data([served])) - logprobs).mean() < 0.05
    assert tiny.sampler_gap(families.plain("qwen3_5_moe", source), [served]) > 0.3


def test_ranks_that_cannot_see_the_run_folder_resume_and_export_through_the_driver(
    build, folder_of, tmp_path
):
    remote, alone = build(folder_of(), "shards", compile=False)
    tiny.step(alone, BATCH[:2])
    alone.save(tmp_path).result()
    with patch("forge_rl.cluster.trainer.checksum", return_value=0):  # as if they had other files there
        remote.load(tmp_path)
        with patch.object(remote, "_fetch", wraps=remote._fetch) as fetch:
            remote.save_model(tmp_path / "model")
    assert fetch.called
    torch.testing.assert_close(dict(remote.optimizer_state()), dict(alone.optimizer_state()), rtol=0, atol=0)
    torch.testing.assert_close(load_file(tmp_path / "model/model.safetensors"), dict(alone.master_weights()))


def test_ranks_join_a_model_of_several_files_as_it_was_published(build, tmp_path):
    source, folder = families.save(tmp_path / "source", "qwen3_5_moe"), tmp_path / "checkpoint"
    remote, _ = build(source, "shards", compile=False)
    folder.mkdir()
    ask(remote, "use_files_of", 2**16)
    remote.save(folder).result()
    ask(remote, "use_files_of", FILE_BYTES)
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(index.values())) > 2
    found = {name: load_file(folder / file)[name] for name, file in index.items()}
    torch.testing.assert_close(found, load_file(f"{source}/model.safetensors"), check_dtype=False)


@pytest.mark.slow
def test_two_cold_workers_share_a_compile_cache(build, folder_of):
    remote, alone = build(folder_of(), "shards", "inductor")
    assert gradient_error(remote, alone) < 1e-4


def test_blocks_that_stay_gathered_between_rows_take_each_update(build, folder_of):
    """One of the two blocks stays, so both ways are in use. Later minibatches also run without gradients."""
    remote, alone = build(folder_of(), "gathered", minibatches=2, lr=1e-4)
    assert gradient_error(remote, alone) < 1e-4
    assert_three_steps_agree(remote, alone)


def test_each_bucket_of_a_checkpoint_is_fetched_once(build, folder_of):
    remote, alone = build(folder_of(), "shards", compile=False)
    with patch("ray.get", wraps=ray.get) as get:
        assert dict(remote.master_weights()).keys() == dict(alone.master_weights()).keys()
    fetched = [call.args[0] for call in get.call_args_list]
    assert len(fetched) == len(set(fetched)) > 0


def test_a_rank_with_no_rows(build, folder_of):
    remote, alone = build(folder_of(), "shards", compile=False)
    one_row = tiny.groups(count=1, size=2)
    assert ask(remote, "rows", one_row) == [1, 0]
    assert gradient_error(remote, alone, one_row) < 1e-4
    unscored = [tiny.group(group.prompt, group.completions, advantages=(None,) * 8) for group in BATCH]
    assert (
        tiny.step(remote, unscored) == tiny.step(alone, unscored) == {"loss": 0, "grad_norm": 0, "lr": 1e-3}
    )


def test_ranks_stay_in_step_through_blank_rows_and_an_empty_minibatch(build, folder_of):
    """The episode's branches lie in three rows, so GSPO's ratio needs a sum over both ranks."""
    main, *others = (
        replace(each.completions[0], opening=RenderedPrompt((n,) * 100, "", ()))
        for n, each in enumerate(tiny.groups(count=3, size=1))
    )
    episode = tiny.group(Prompt((1,), ""), (replace(main, branches=tuple(others)),), (1.0,))
    groups = [tiny.group(BATCH[0].prompt, BATCH[0].completions, advantages=(None,) * 8), episode]
    remote, alone = build(
        folder_of(), "shards", compile=False, algorithm={"name": "gspo"}, minibatches=2, epochs=2, lr=1e-4
    )
    assert ask(remote, "rows", [episode]) == [2, 1]
    data = tiny.data(alone, groups)
    assert remote.forward(data) == pytest.approx(alone.forward(data), abs=1e-5)
    padding = {"tokens/padding_share": 0}
    expected = tiny.step(alone, groups) | padding
    assert tiny.step(remote, groups) | padding == pytest.approx(expected, rel=1e-2, abs=1e-6)


@pytest.mark.parametrize("others_wait", [False, True])
def test_a_failed_forward_pass_rules_out_a_save_if_ranks_still_wait(others_wait, folder_of):
    config = tiny.config(folder_of(), cluster={})
    blueprint = Blueprint.of(resolve(config), 40, "torch", Hardware.of(tiny.CPU))
    ranks = Mock(ask_all=Mock(side_effect=SetupError("It did not compile.")), are_busy=lambda: others_wait)
    remote = RemoteTrainer(ranks, blueprint)
    with patch("ray.put"), pytest.raises(SetupError):
        remote.forward([])
    assert bool(remote.updates_begun) is others_wait


@pytest.mark.slow
def test_several_updates_a_step(build, folder_of):
    assert_three_steps_agree(*build(folder_of(), "replicas_x_shards", minibatches=2, epochs=2, lr=1e-4))


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "qwen3_moe", "lfm2"])
def test_other_architectures_shard(kind, build, folder_of):
    assert gradient_error(*build(folder_of(kind), "shards", compile=False)) < 1e-4


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_other_architectures_split(kind, build, folder_of):
    folder = folder_of(kind, num_key_value_heads=2)
    assert gradient_error(*build(folder, "tensor", compile=False)) < 1e-4


@pytest.mark.parametrize("precision", ["bf16", slow("fp8")])
@pytest.mark.parametrize("layout", ["shards", pytest.param("shards_x_tensor", marks=pytest.mark.slow)])
def test_low_precision_is_near_one_process(layout, precision, build, folder_of):
    remote, alone = build(folder_of(), layout, precision=precision)
    # Splitting a matrix changes its FP8 scales, and so the rounding.
    assert gradient_error(remote, alone) < (0.5 if (precision, layout) == ("fp8", "shards_x_tensor") else 0.1)
    assert {weight.dtype for _, weight in remote.master_weights()} == {torch.float32}


def test_each_worker_holds_its_share_of_policy_and_reference(build, folder_of):
    remote, alone = build(folder_of(num_hidden_layers=6), "shards", compile=False)
    total = sum(parameter.numel() for parameter in alone.policy.parameters())
    tiny.step(remote, BATCH)
    assert ask(remote, "parameters_held") == [[total // 2] * 2] * 2
    assert ask(remote, "most_allocated") == [total // 2] * 2


@pytest.mark.slow
def test_a_sharded_model_saves_under_the_plain_names(build, folder_of, tmp_path):
    folder = folder_of(tie_word_embeddings=True)
    remote, alone = build(folder, "shards_x_tensor", activation_checkpointing=True)
    tiny.save_trained(remote, folder, tmp_path)
    torch.testing.assert_close(tiny.plain(tmp_path).state_dict(), tiny.plain(folder).state_dict())
    tiny.step(remote, BATCH), tiny.step(alone, BATCH)
    torch.testing.assert_close(dict(remote.optimizer_state()), dict(alone.optimizer_state()))


@pytest.mark.slow
def test_gathers_that_end_together_do_not_crash_a_worker(private_ray):
    """With gloo's usual two threads a group, this frees memory twice within a few thousand gathers."""

    class Gathering(TrainerActor):
        def gather(self):
            from torch.distributed._functional_collectives import all_gather_tensor

            own, world = torch.tensor([torch.distributed.get_rank()]), torch.distributed.group.WORLD
            for _ in range(200):
                gathered = [each.wait() for each in [all_gather_tensor(own, 0, world) for _ in range(50)]]
            return gathered[-1].tolist()

    ranks = TrainerRanks([ray.remote(Gathering).remote(tiny.CPU) for _ in range(2)], 120)
    ranks.connect()
    assert ranks.ask_all(Gathering.gather) == [[0, 1], [0, 1]]


@pytest.mark.parametrize(
    ("name", "layout", "lora"),
    [
        ("qwen3_5_moe", "shards", None),
        pytest.param("gemma4_e2b", "shards", None, marks=pytest.mark.slow),
        pytest.param("gpt_oss", "shards", {"rank": 2}, marks=pytest.mark.slow),
        pytest.param("qwen3_5", "shards", {"rank": 2}, marks=pytest.mark.slow),
        pytest.param("nemotron_h", "shards", None, marks=pytest.mark.slow),
        pytest.param("gemma4_e2b", "tensor", None, marks=pytest.mark.slow),
        pytest.param("gemma3_4b", "tensor", None, marks=pytest.mark.slow),
        # Experts and recurrent layers stay whole on each rank.
        *(slow(name, "tensor", None) for name in ("qwen3_moe", "granite4_h", "lfm2", "nemotron_h")),
    ],
)
def test_current_families_are_sharded(name, layout, lora, build, tmp_path):
    source = families.save(tmp_path, name)
    remote, alone = build(source, layout, compile=False, lora=lora, activation_checkpointing=True)
    if lora:  # until the first update, half of each adapter has no gradient
        tiny.step(remote, BATCH[:2])
        tiny.step(alone, BATCH[:2])
    assert gradient_error(remote, alone, BATCH[:2]) < (1e-2 if lora else 1e-4)


@pytest.mark.parametrize(
    ("family", "layout", "backend", "settings"),
    [
        ("qwen3_moe", "experts", "aot_eager", {"activation_checkpointing": True}),
        slow("deepseek_v3", "shards_x_experts", None, {"router_aux_loss_coef": 0.1}),
        slow("qwen3_moe", "experts", "inductor", {"activation_checkpointing": True}),
        slow("gpt_oss", "experts", "aot_eager", {"lora": {"rank": 2}}),
        slow("glm4_5", "experts", "recording", {"activation_checkpointing": True}),
        slow("gpt_oss", "context_x_experts", None, {"activation_offload": True}),
        slow("qwen3_5_moe", "replicas_x_experts", None, {"activation_checkpointing": True}),
        slow("gemma4_moe", "experts_of_4", None, {"lora": {"rank": 2, "base": "nf4"}}),
    ],
    ids=str,
)
def test_split_experts_equal_one_process(family, layout, backend, settings, build, workers, tmp_path):
    if backend == "inductor":  # ranks then run different graphs side by side
        workers(2).ask_all(Inspected.build_next_with_shorter_rows, (64,))
    remote, alone = build(families.save(tmp_path, family), layout, backend, bool(backend), **settings)
    if "lora" in settings:  # until the first update, half of each adapter has no gradient
        tiny.step(remote, BATCH[:2])
        alone.restore(remote.master_weights())
    one_row = [replace(tiny.groups(count=1, size=1)[0], prompt=Prompt(tuple(range(90)), ""))]
    for groups in BATCH[:3], one_row:
        assert gradient_error(remote, alone, groups) < 1e-4
    assert backend != "inductor" or ask(remote, "row_lengths", one_row) == [[128], [64]]
    assert tiny.step(remote, BATCH[:2])["grad_norm"] == pytest.approx(
        tiny.step(alone, BATCH[:2])["grad_norm"], rel=1e-4
    )
    assert not any(worker_stats["compile/new_graphs"] for worker_stats in ask(remote, "worker_stats"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_split_experts_learn_from_a_dense_teacher_or_a_split_one(kind, build, folder_of):
    algorithm = {"name": "distill", "teacher": folder_of(kind)}
    remote, alone = build(folder_of("qwen3_moe"), "experts", compile=False, algorithm=algorithm)
    data = rollout_data(BATCH[:2])
    assert remote.forward(data, "teacher") == pytest.approx(alone.forward(data, "teacher"), abs=1e-4)


@pytest.mark.slow
def test_split_experts_beside_fp8_layers_are_near_one_process(build, tmp_path):
    settings = {"precision": "fp8", "activation_checkpointing": True}
    remote, alone = build(families.save(tmp_path, "qwen3_moe"), "experts", **settings)
    assert gradient_error(remote, alone, BATCH[:2]) < 0.2


@pytest.mark.slow
def test_more_shards_than_experts(build, tmp_path):
    source = families.save(
        tmp_path / "source", "qwen3_moe", num_experts=2, num_experts_per_tok=1, norm_topk_prob=False
    )
    remote, alone = build(source, "shards_x_experts", compile=False)
    assert gradient_error(remote, alone, BATCH[:2]) < 1e-4
    tiny.step(remote, BATCH[:2])
    remote.save(tmp_path).result()
    assert_ranks_read_their_own_parts(remote, alone, tmp_path)
    for arrays, _ in ask(remote, "received_weights"):
        weights = {name: torch.tensor(values) for name, values in arrays.items()}
        torch.testing.assert_close(weights, dict(alone.master_weights()), rtol=0, atol=0)


def test_experts_that_get_no_token_have_a_gradient_of_zero_and_padding_goes_nowhere(build, tmp_path):
    source = families.save(tmp_path, "gpt_oss")
    tensors = load_file(tmp_path / "model.safetensors")
    for name in tensors:
        if name.endswith("router.bias"):
            tensors[name][:2] = 50
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    remote, alone = build(source, "experts", compile=False)
    (batch,) = tiny.rows(alone, tiny.groups(count=1, size=2))
    tokens = batch.host_row.used_tokens
    layers = k = 2
    assert ask(remote, "pairs_received", tiny.groups(count=1, size=2)) == [tokens * k * layers, 0]
    assert gradient_error(remote, alone, BATCH[:2]) < 1e-4
    for name, gradient in ask(remote, "gradients", BATCH[:2])[0].items():
        assert ".experts." not in name or (gradient[:2].any() and not gradient[2:].any())


@pytest.mark.parametrize(
    ("layout", "lora"),
    [
        ("experts", None),
        slow("experts", {"rank": 2, "base": "nf4"}),
        slow("shards_x_experts", {"rank": 2}),
        slow("experts", {"rank": 2, "base": "nf4", "experts": False}),
    ],
    ids=str,
)
def test_split_experts_reach_a_generator_a_share_at_a_time(layout, lora, build, tmp_path):
    source = families.save(tmp_path, "gpt_oss")  # whose biases NF4 leaves in another order
    remote, alone = build(source, layout, compile=False, lora=lora, precision="bf16", lr=0.03)
    tiny.step(remote, BATCH[:1])
    alone.restore(remote.master_weights())
    expected = {name: tensor.bfloat16().float() for name, tensor in alone.policy_weights()}
    for weights, shapes in ask(remote, "received_weights"):
        found = {name: torch.tensor(values) for name, values in weights.items()}
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        assert {shape[0] for shape in shapes if len(shape) == 3} == {2}  # of four experts

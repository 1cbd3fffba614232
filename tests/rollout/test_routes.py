"""Routes on their way from an engine into packed rows, and whether a run replays them."""

import asyncio
import json
import logging
import random
from array import array
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from forge_rl.algorithms.datum import Datum, rollout_data
from forge_rl.engines.engine import Sampling
from forge_rl.engines.generator import LocalGenerator
from forge_rl.envs.call_tree import CallInput, CallTree
from forge_rl.envs.policy import GroupSetup, Policy
from forge_rl.errors import SetupError
from forge_rl.models import routing
from forge_rl.recipe import resolve
from forge_rl.records import PartialRollout, Prompt, SampleResult, TokenArrays
from forge_rl.rollout.sampler import Batch, Sampler
from forge_rl.runs.in_flight import read_in_flight, write_in_flight
from forge_rl.session import Session
from forge_rl.training.layout import Layout
from forge_rl.training.row_batch import RowPacker
from forge_rl.workers.event_loop import EventLoopThread
from tests import tiny
from tests.chat.renderers import renderer_of

# A route here is no choice of experts, but the position, the token that it read, and the weights' version.
ROUTING = routing.Routing(layers=1, k=3, experts=256)
SAMPLING = Sampling(12, 1.0, frozenset([tiny.EOS]), ("zz",), tiny.tokenizer().decode)
PROMPT = Prompt((5, 6, 7), "Q")


class Marking(tiny.Scripted):
    version = 0

    def __init__(self, script):
        super().__init__(script, SAMPLING)
        self.requests = []

    def add(self, key, request):
        super().add(key, request)
        self.requests.append(request)
        output = self._outputs[key]
        read = enumerate([*request.prompt, *output.token_ids[:-1]])
        marks = np.array([(position, token % 256, self.version) for position, token in read], np.uint8)
        output.set_routes(marks[request.routes_from - 1 :])


def packed(data, row_tokens=64):
    """The route of each position that a datum's tokens are predicted from, back to its start."""
    found = {}
    for batch in RowPacker(Layout(tiny.CPU, None), row_tokens, "prompts", False, routing=ROUTING).batches(
        data
    ):
        row = batch.host_row
        assert (row.routes[len(row.parents) :] == -1).all()
        for index, offset in dict(zip(row.samples.tolist(), row.sources.tolist(), strict=True)).items():
            path = [offset]
            while row.parents[path[0]] != path[0]:
                path.insert(0, row.parents[path[0]])
            found[index] = row.routes[path, 0].tolist()
    return [found[index] for index in range(len(data))]


def versions(groups):
    """Check that each route lies where it was taken, and return the routes' versions for each sequence."""
    data = rollout_data(groups)
    routes = packed(data)
    for datum, own in zip(data, routes, strict=True):
        read = enumerate([*datum.prompt, *datum.tokens.ids[:-1]])
        assert [route[:2] for route in own] == [[position, token % 256] for position, token in read]
    return ["".join(str(route[2]) for route in own) for own in routes]


def in_slices(env, script, folder, budgets=(4, 8, 12), size=2):
    """Sample a group with new weights for each slice, and a checkpoint and a new sampler in between."""
    engine = Marking(script)
    generator = LocalGenerator(engine, ())
    batch = Batch("test", env, {0: PROMPT}, size, 1.0, records_routes=True)
    states = batch.unstarted()
    for engine.version, budget in enumerate(budgets):
        generator.load_weights({}, engine.version)
        groups = []
        with EventLoopThread() as loop, Sampler(generator, SAMPLING, 0, loop) as sampler:
            on_group = lambda _, group, groups=groups: groups.append(group)  # noqa: E731
            before = sampler.result(sampler.start(batch, states, budget, on_group))
        states = read_in_flight(folder, json.loads(json.dumps(write_in_flight(folder, {1: before}))))[1]
        assert states == before
    return groups, states[0], engine.requests


def test_each_slice_keeps_the_routes_that_sampled_it_and_a_prompts_are_sent_and_held_once(tmp_path):
    z = tiny.tokenizer().encode("z")[0]
    reply = [1, 2, 3, 4, 1, 2, 3, z, z, 1, 2, 3]  # its stop text spans two slices, so the last is cut
    groups, stored, requests = in_slices(tiny.single_turn(), lambda r: reply[r.already_sampled :], tmp_path)
    assert versions(groups) == ["00" + "0000" + "1111" + "2"] * 2
    assert [request.routes_from for request in requests] == [1, 3, 7, 7, 11, 11]
    for first, second in (groups[0].completions, stored):
        assert first.prompt_routes is second.prompt_routes


def test_later_turns_bring_their_context_and_a_fork_keeps_the_routes_of_its_past(tmp_path):
    renderer = renderer_of(tiny.tokenizer())

    async def run(prompt, policy, seed):
        first = await policy.sample(policy.first_input(prompt, renderer), key=0, seed=0, limit=12)
        calls = [first]
        for n in (1, 2):
            calls.append(await policy.sample(CallInput(renderer, array("i", [n, 9]), [], first), n, n, 12))
        tree = CallTree()
        for call in calls:
            tree.add(call)
        return tree.completion(calls[-1], "Q")

    script = lambda request: [3, 4, tiny.EOS][request.already_sampled :]  # noqa: E731
    groups, _, _ = in_slices(SimpleNamespace(run=run), script, tmp_path, budgets=(4, 6, 12), size=1)
    # The prompt, the first reply, what follows it, and the next reply.
    assert versions(groups) == ["00" + "000" + "11" + "122", "00" + "000" + "22" + "222"]


def test_tokens_that_a_failed_replica_streamed_get_their_routes_from_the_next():
    engine = Marking(lambda _: [3, tiny.EOS])

    async def generate(request, _):
        if not request.already_sampled:
            return SampleResult(tiny.tokens([1, 2]), stopped=False)
        return tiny.generate(engine, [request])[0].result(0)

    async def run():
        setup = GroupSetup(generate, SAMPLING, array("i", PROMPT.token_ids), 0, ("", 0), 1.0, 0, True)
        policy = Policy(setup, 0, PartialRollout())
        policy.begin_slice(12)
        return await tiny.single_turn().run(PROMPT, policy, 0)

    assert versions([tiny.group(PROMPT, (asyncio.run(run()),), [1.0])]) == ["000000"]


def test_sequences_that_disagree_on_a_common_start_get_the_same_routes_in_rows_of_any_length():
    rng = random.Random(0)
    data = []
    for group in range(12):
        prompt = tuple(rng.choices((1, 2), k=rng.randint(1, 6)))
        of_prompt = rng.randbytes(3 * len(prompt) - 3)
        for index in range(3):
            length = rng.randint(1, 5)
            tokens = replace(TokenArrays.given([3] * length), routes=rng.randbytes(3 * length))
            if group == 5:  # of a rollout that began without routes
                tokens += TokenArrays.given([3])
            data.append(Datum(prompt, tokens, group, index, prompt_routes=of_prompt * (group != 5)))
    routes = packed(data, 256)
    assert routes == packed(data, 11) == packed(data, 20)
    for datum, own in zip(data, routes, strict=True):
        after_prompt = [expert for route in own[len(datum.prompt) :] for expert in route]
        assert after_prompt == ([-1] * len(after_prompt) if datum.group == 5 else [*datum.tokens.routes[3:]])


def test_auto_replays_says_so_and_spares_evaluation(folder_of, caplog):
    caplog.set_level(logging.INFO)
    with Session(resolve(tiny.config(folder_of("qwen3_moe"), eval={"holdout": 2}))) as session:
        session.start()
        session.publish(version=0)
        (batch, *_) = session.trainer.packer.batches(rollout_data(session.rollouts.collect(1)))
        asked = []
        submit = session.generator.submit
        session.generator.submit = lambda request, _: asked.append(request.routes_from) or submit(request)
        session.evaluator.evaluate_if_due(0)
    assert "Router replay is on" in caplog.text
    assert set(asked) == {None}
    assert ((batch.row.routes >= 0).all(2).all(1) == (batch.row.counts > 0)).all()
    assert all((row.routes == -1).all() for row in session.trainer.packer.blank_rows())


def test_true_is_refused_where_auto_turns_it_off(folder_of, caplog, monkeypatch):
    with pytest.raises(SetupError, match="no mixture of experts") as refusal:
        tiny.build(folder_of(), rollout={"router_replay": True})
    assert refusal.value.key == "rollout.router_replay"
    assert not tiny.build(folder_of("qwen3_moe"), rollout={"router_replay": False})[1].replays_routes()
    assert "Router replay" not in caplog.text
    monkeypatch.setattr(routing.Steering, "on_choice", lambda _, own: own)
    with pytest.raises(SetupError, match="did not take given experts"):
        tiny.build(folder_of("qwen3_moe"), rollout={"router_replay": True})
    assert not tiny.build(folder_of("qwen3_moe"))[1].replays_routes()
    assert "Router replay is off, because this model's routers" in caplog.text

"""Each optional feature, as sections of a tiny recipe. The promises that hold for all are tested on these."""

import json
from pathlib import Path

from tests import seeing_models, tiny

RECIPES = Path(__file__).parents[1] / "recipes"
ECHO = """
class Echo:
    def reset(self, row, seed): self.seed = seed
    def step(self, message): return str(self.seed % 10), len(message) % 3
"""
SCREENS = """
import random, PIL.Image
class Screens:
    def reset(self, row, seed): return row["image"].rotate(180)
    def step(self, message):
        return ["Now:", PIL.Image.frombytes("RGB", (16, 16), random.randbytes(768))], len(message) % 3
"""
# It calls in parallel, forks one conversation twice, starts another, and waits as no seed decides.
AGENT = """
import asyncio, json, random, urllib.request

async def ask(episode, messages, **asked):
    await asyncio.sleep(random.SystemRandom().uniform(0, 0.02))
    body = json.dumps({"messages": messages, **asked}).encode()
    key = {"Authorization": f"Bearer {episode.api_key}"}
    request = urllib.request.Request(f"{episode.base_url}/chat/completions", body, key)
    reply = json.load(await asyncio.to_thread(urllib.request.urlopen, request))
    return [*messages, reply["choices"][0]["message"]]

async def run(episode):
    first = await ask(episode, episode.messages)
    later = [[*first, {"role": "user", "content": word}] for word in ("a", "b")]
    ends = await asyncio.gather(*(ask(episode, each) for each in later))
    last = await ask(episode, [{"role": "user", "content": ends[0][-1]["content"][:3] + "?"}])
    return sum(len(each[-1]["content"]) for each in (*ends, last)) % 3
"""
# Then it asks for JSON, with the top log-probs of each token.
SCHEMA_AGENT = (
    AGENT
    + """
async def run_with_schema(episode):
    schema = {"name": "pair", "schema": {"type": "array", "items": {"enum": [1, 22, 333]}, "maxItems": 2}}
    asked = {"response_format": {"type": "json_schema", "json_schema": schema}}
    asked |= {"logprobs": True, "top_logprobs": 2}
    reward = await run(episode)
    *_, reply = await ask(episode, [{"role": "user", "content": "Two numbers?"}], **asked)
    return reward + sum(json.loads(reply["content"])) % 2
"""
)
# A random model writes no call, so some of this one's tokens are whole calls of the `python` tool.
CELL = "import random; n = globals().get('n', 0) + %d; n, random.randrange(9)"
CALLS = [
    f"<tool_call>{json.dumps({'name': 'python', 'arguments': {'code': CELL % n}})}</tool_call>"
    for n in range(40)
]
NAMES = [
    "dr_grpo",
    "dapo",
    "gspo",
    "cispo",
    "rloo",
    "reinforce_pp",
    "own",
    "lora",
    "offload",
    "nf4",
    "adamw_8bit",
    "fp16",
    "model",
    "episodes",
    "agent",
    "schema",
    "mix",
    "images",
    "moe",
    "partial",
    "curriculum",
    "python",
    "tasks",
    "sft",
    "dpo",
    "distill",
]
# Each feature is in one of these, so that the quick tests need few runs.
COMBINED = [
    "dr_grpo+lora+mix+images",
    "dapo+model+curriculum",
    "gspo+agent+schema+moe",
    "cispo+episodes+tasks",
    "rloo+own+nf4+offload",
    "reinforce_pp+partial+python+adamw_8bit",
    "sft+fp16",
    "dpo",
    "distill",
]


def config(names, folder, compile=False, **changes):
    """`names` may join several with +. The model and other files go into `folder`, once."""
    model, own = folder / "policy", f"{RECIPES}/own_algorithm.py"
    if not model.exists():
        tiny.save(model, eos_token_id=tuple(range(256, 290)))
        tiny.save_classifier(folder / "judge", "distilbert")
        (folder / "echo.py").write_text(ECHO)
        (folder / "screens.py").write_text(SCREENS)
        tiny.save(folder / "teacher", "llama", seed=1, vocab_size=300, hidden_size=96)
        (folder / "agent.py").write_text(SCHEMA_AGENT)
        (folder / "dozen.csv").write_text("prompt,answer\n" + "".join(f"Say {n},{n}\n" for n in range(12)))
        (folder / "more.csv").write_text("prompt,answer\nOne,1\nTwo,2\nThree,3\n")
        tiny.model(eos_token_id=(256, *range(297, 320))).save_pretrained(folder / "coder")
        texts = "name", "description", "parameters.properties.code.description"  # the schema fills a row
        listing = " ~ ".join(f"tools[0].function.{text}" for text in texts)
        tokenizer = tiny.tokenizer(tiny.CHAT_TEMPLATE.replace("tools | tojson", listing + " ~ ' code'"))
        tokenizer.add_tokens(CALLS)
        tokenizer.save_pretrained(folder / "coder")
    if "images" in names and not (folder / "seeing").exists():
        seeing_models.save(folder / "seeing", "qwen3_vl", wide=True)
        pictures = (seeing_models.picture(n, (16 + 8 * (n % 3), 16)).data_url() for n in range(8))
        rows = (json.dumps({"prompt": "What?", "image": each, "answer": "1"}) for each in pictures)
        (folder / "pictures.jsonl").write_text("\n".join(rows))
    if "moe" in names and not (folder / "moe").exists():
        tiny.save(folder / "moe", "qwen3_moe", eos_token_id=tuple(range(256, 290)))
    features = {
        "moe": {"model": str(folder / "moe")},
        "images": {
            "model": str(folder / "seeing"),
            "data": {"task": None, "path": f"{folder}/pictures.jsonl"},
        },
        "screens": {
            "episodes": {"environment": f"{folder}/screens.py:Screens", "max_turns": 4},
            "rewards": [{"builtin": "environment"}],
            "data": {"max_prompt_tokens": 104},
            "rollout": {"max_new_tokens": 128, "stop": list("aeiounrstlmd0123456789")},
            "trainer": {"row_tokens": 256},
        },
        "train_vision": {"trainer": {"train_vision": True}},
        "dr_grpo": {"algorithm": {"name": "dr_grpo", "entropy_coef": 0.1}},
        "dapo": {"algorithm": {"name": "dapo"}, "rollout": {"group_size": 2, "max_staleness": 1}},
        "gspo": {"algorithm": {"name": "gspo"}, "trainer": {"minibatches": 2}},
        "cispo": {"algorithm": {"name": "cispo"}, "trainer": {"epochs": 2}},
        "rloo": {"algorithm": {"name": "rloo", "kl_coef": 0.1}},
        "reinforce_pp": {"algorithm": {"name": "reinforce_pp", "kl_coef": 0.1}},
        "own": {
            "algorithm": {"advantage_function": f"{own}:above_median", "loss_function": f"{own}:reinforce"}
        },
        "lora": {"trainer": {"lora": {"rank": 4}}, "algorithm": {"kl_coef": 0.1}},
        "nf4": {"trainer": {"lora": {"rank": 4, "base": "nf4"}}},
        "model": {"rewards": [{"model": str(folder / "judge"), "args": {"max_tokens": 128}}]},
        "episodes": {
            "episodes": {"environment": f"{folder}/echo.py:Echo", "max_turns": 3},
            "rewards": [{"builtin": "environment"}],
            "rollout": {"max_staleness": 1},
        },
        "agent": {
            "episodes": {"agent": f"{folder}/agent.py:run"},
            "rewards": [{"builtin": "environment"}],
            "data": {"max_prompt_tokens": 104},
            "rollout": {"max_staleness": 1},
        },
        "schema": {
            "episodes": {"agent": f"{folder}/agent.py:run_with_schema"},
            "rewards": [{"builtin": "environment"}],
            "data": {"max_prompt_tokens": 104},
        },
        "sft": {"algorithm": {"name": "sft"}, "trainer": {"optimizer": {"betas": [0.8, 0.9], "eps": 1e-6}}},
        "dpo": {"algorithm": {"name": "dpo"}},
        "distill": {"algorithm": {"name": "distill", "teacher": str(folder / "teacher")}, "rewards": []},
        "adapters": {"trainer": {"lora": {"rank": 4}}},
        "adamw_8bit": {"trainer": {"optimizer": {"name": "adamw_8bit"}}},
        "fp16": {"trainer": {"precision": "fp16"}},
        "offload": {"trainer": {"activation_offload": True}},
        "muon": {"trainer": {"optimizer": {"name": "muon"}}},
        "partial": {"rollout": {"max_staleness": 3, "partial": True}},
        "python": {
            "episodes": {"tools": ["python"], "max_turns": 3},
            "rollout": {"max_new_tokens": 96},
            "trainer": {"row_tokens": 256},
        },
        "curriculum": {"data": {"curriculum": True, "task": None, "path": f"{folder}/dozen.csv"}},
        "tasks": {
            "tasks": {
                "inherits": {"eval": {"holdout": 2}},
                "single": {
                    "weight": 2,
                    "data": {"path": f"{folder}/dozen.csv", "curriculum": True},
                    "episodes": None,
                    "rewards": tiny.VARIED_REWARD,
                    "rollout": {"max_new_tokens": 9, "group_size": 3},
                },
            }
        },
        "three_tasks": {
            "tasks": {
                "single": {"rollout": {"max_new_tokens": 9, "group_size": 3}, "eval": {"holdout": 2}},
                "python": {
                    "episodes": {"tools": ["python"], "max_turns": 3},
                    "rollout": {"max_new_tokens": 96},
                },
                "agent": {
                    "episodes": {"agent": f"{folder}/agent.py:run"},
                    "rewards": [{"builtin": "environment"}],
                    "data": {"max_prompt_tokens": 104},
                },
            },
            "trainer": {"row_tokens": 256},
        },
        "mix": {
            "data": {"mix": {"more": {"path": str(folder / "more.csv"), "weight": 0.7}}},
            "rewards": [*tiny.VARIED_REWARD, {"function": f"{RECIPES}/moving_in.py:boxed", "style": "trl"}],
        },
    }
    sections = {
        "steps": 3,
        "rewards": tiny.VARIED_REWARD,
        "rollout": {"prompts_per_step": 3, "max_logprob_gap": None},
        "trainer": {"lr": 1e-3},
        "checkpoint": {"every": 1},
    }
    if {"sft", "dpo"} & set(names.split("+")):
        sections |= {"rewards": [], "rollout": None, "data": {"task": None, "path": f"{RECIPES}/sums.csv"}}
        sections |= {"trainer": {"lr": 1e-3, "batch_size": 7}, "eval": {"holdout": 5}}
    for layer in [*(features[name] for name in names.split("+")), changes]:
        sections |= {k: (sections.get(k) or {}) | v if isinstance(v, dict) else v for k, v in layer.items()}
    return tiny.config(
        folder / "coder" if {"python", "three_tasks"} & set(names.split("+")) else model, compile, **sections
    )

"""The model cards of a run's `model/` and `adapter/`.

They are meant to be published, so they hold no text of the recipe that could be a path or a credential.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub import EvalResult, ModelCard, ModelCardData

from forge_rl.config import Config
from forge_rl.models.loading import Pretrained
from forge_rl.records import Metrics
from forge_rl.runs.journal import finite_values
from forge_rl.system.files import explain_write_errors, write_file
from forge_rl.version import VERSION

FILE = "README.md"
_TAG = "forge-rl"
_NF4 = (
    "- Quantisation: the base's blocks were rounded to NF4 (QLoRA), with a scale for each 64 numbers. The "
    "adapter belongs to that rounded base, and the merged model includes the rounding"
)
# A reward names its own metrics, so a name may be any text. This leaves out markup, paths and URLs.
_PLAIN_METRIC = re.compile(r"eval(/[\w .@+-]+){1,4}")


def write_cards(
    run_folder: Path,
    config: Config,
    source: Pretrained,
    step: int,
    logged: Sequence[Metrics],
    forked_at: int | None = None,
) -> None:
    """Write the cards of what the run has saved after `step`. `logged` are rows with comparable scores."""
    first = _evaluation(config, logged, 0)
    last = _evaluation(config, logged, step)
    results = [EvalResult("text-generation", "custom", "Held-out rows", *score) for score in last.items()]
    hub_name = source.name if source.commit else None
    origin = hub_name or _ancestor(source)
    base = f"[{origin}](https://huggingface.co/{origin})" if origin else "a local model"
    if hub_name:
        base += f", at commit `{source.commit}`"
    elif origin:
        base = f"a local model that was trained from {base}"
    facts = [f"- Base: {base}", *_method(config, source, step)]
    if forked_at is not None:
        facts.append(f"- Forked: after step {forked_at:,} of another run, whose settings may differ")
    text = "\n".join([*facts, "", *_table(first, last)])
    name = f"{origin.rpartition('/')[2] if origin else 'A model'} after {config.algorithm.name}"
    # An adapter loads only on the very model that it was trained on.
    for part, library, base_model in ("model", "transformers", origin), ("adapter", "peft", hub_name):
        data = ModelCardData(
            base_model=base_model,
            library_name=library,
            pipeline_tag="text-generation",
            tags=[_TAG, config.algorithm.name, *(["lora"] if part == "adapter" else [])],
            model_name=name if results else None,
            eval_results=results or None,
        )
        card = ModelCard(f"---\n{data.to_yaml()}\n---\n\n# {name}\n\n{text}\n")
        if (run_folder / part).is_dir():
            with explain_write_errors(run_folder / part):
                write_file(run_folder / part / FILE, str(card))


def _evaluation(config: Config, logged: Sequence[Metrics], step: int) -> Metrics:
    metrics = finite_values(next((row for row in logged if row["step"] == step), {}))
    names = (name for name in metrics if _PLAIN_METRIC.fullmatch(name))
    return {name: metrics[name] for name in names if config.origin.secrets.redact(name) == name}


def _ancestor(source: Pretrained) -> str | None:
    """Return the hub model from which a local one was trained, if it has a card of ours that names one."""
    with suppress(OSError, ValueError):
        text = Path(source.name, FILE).read_text(encoding="utf-8")
        if f"\n- {_TAG}\n" in text:
            base = ModelCard(text).data.get("base_model")
            return base if isinstance(base, str) else None
    return None


def _method(config: Config, source: Pretrained, step: int) -> list[str]:
    departures = config.algorithm.departures()
    numbers = [f"`{key}={value}`" for key, value in departures.items() if isinstance(value, int | float)]
    others = [f"its own `{key}`" for key, value in departures.items() if not isinstance(value, int | float)]
    lora = config.trainer.lora
    trained = "all weights" if lora is None else f"LoRA adapters of rank {lora.rank} and alpha {lora.alpha:g}"
    if lora and lora.expert_rank:
        trained += f", with rank {lora.expert_rank} for experts"
    rounding = [_NF4] if config.trainer.has_nf4_base else []
    return [
        *rounding,
        f"- Method: {', '.join([config.algorithm.name, *numbers, *others])}, with forge_rl {VERSION}",
        f"- Trained: {trained}{', which an earlier run began' if source.adapter else ''}",
        f"- Steps: {step:,}, at a learning rate of {config.trainer.lr:g}",
    ]


def _table(first: Metrics, last: Metrics) -> list[str]:
    if not last:
        return ["These weights were not evaluated."]
    before = {name: f"{value:.4g}" for name, value in first.items()}
    rows = [f"| `{name}` | {before.get(name, '')} | {value:.4g} |" for name, value in last.items()]
    return ["## Evaluation", "", "| Metric | Before this run | These weights |", "|---|---|---|", *rows]

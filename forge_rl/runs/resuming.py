"""Whether a recipe, and the data, model and code that it names, may go on with a stored run."""

import hashlib
import json
import logging
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from forge_rl.config import RESERVED_LABELS, Config, stored_recipe, with_defaults
from forge_rl.config.secrets import concealed_names, hide_named, same_but_for_credentials
from forge_rl.config.sections.tasks import within_task
from forge_rl.errors import SetupError
from forge_rl.runs import journal
from forge_rl.runs.best import out_of_patience
from forge_rl.runs.checkpoints import newest_first
from forge_rl.runs.earlier_defaults import ADDED_KEYS, stored_lora, with_defaults_of
from forge_rl.runs.identity import FILE, Fingerprints, Identity, read
from forge_rl.system.files import checksum
from forge_rl.system.plain_data import Key, at, dotted, leaves_of, texts_in

log = logging.getLogger(__name__)

# A key, or a section, that changes how a run is carried out or watched, and not what it learns.
MAY_CHANGE = (
    *("steps", "data.epochs", "compile", "device", "cluster", "checkpoint", "logging", "profile"),
    *("output_dir", "sandbox", "data.encoding", "data.max_dropped"),
    *(f"eval.{name}" for name in ("every", "limit", "sets", "samples", "temperature", "patience")),
    *(
        f"rewards.*.{name}"
        for name in ("timeout", "concurrency", "retries", "outage_timeout", "judge.url", "judge.api_key")
    ),
    *("episodes.timeout", "episodes.outage_timeout", "episodes.concurrency", "episodes.listen"),
    *("episodes.mcp.*.url", "episodes.mcp.*.headers", "episodes.images"),
    *("trainer.row_tokens", "trainer.activation_checkpointing", "trainer.activation_offload"),
    *("rollout.engine", "rollout.max_logprob_gap"),
    *(f"rollout.vllm.{name}" for name in ("gpu_memory_utilization", "kv_cache_memory_bytes")),
    *(f"rollout.vllm.{name}" for name in ("max_num_seqs", "max_num_batched_tokens", "compilation_config")),
    *("rollout.precision", "rollout.vllm.speculative_config"),
)
_ENTRY = re.compile(r"^(rewards|episodes\.mcp)\.[^.]+")
_EVALUATION_KEYS = ("sets", "limit", "samples", "temperature")  # those that change its scores


class OtherRunError(SetupError):
    """The folder holds a run that this recipe, data or code does not continue."""


class Edits(NamedTuple):
    """What has changed since a run last started, of the things that may."""

    code: list[str]  # files, functions and reward models
    scorers: list[str]  # those of them on which a score depends
    evaluation: list[str]  # its keys, or its data


def with_first_defaults(config: Config) -> Config:
    """Return the recipe with the defaults that the run in `output_dir` began with, where today's differ."""
    if config.output_dir is None or not Path(config.output_dir, FILE).is_file():
        return config
    identity = read(Path(config.output_dir), "output_dir")
    if identity.finished is None and not _has_trained(Path(config.output_dir)):
        return config
    return with_defaults_of(identity, config)


def earlier_run(config: Config) -> Identity | None:
    """Return the run in `output_dir`, if there is one. Refuse a recipe that would not continue it.

    A run that ended before its first step begins afresh, with any recipe.
    """
    if config.output_dir is None or not Path(config.output_dir, FILE).is_file():
        return None
    folder = Path(config.output_dir)
    identity = read(folder, "output_dir")
    old = _comparable_recipe(identity, config)
    new = with_defaults(stored_recipe(config))
    if identity.finished is None and not _has_trained(folder):
        return Identity({}, wandb_id=identity.wandb_id) if old == new else None
    _allow_for_equivalents(identity, config, old, new)
    if changes := list(_changes(old, new)):
        shown = hide_named(old, concealed_names(new)) if identity.format == 1 else old
        listing = "".join(f"\n  {dotted(key)}: {_json(shown, key)} -> {_json(new, key)}" for key in changes)
        raise _refusal(folder, f"was begun with another recipe:{listing}\nPut these back to resume it.")
    if keys := _changed_guesses(identity, config):
        raise _refusal(
            folder,
            f"was begun with another value of {', '.join(keys)}, which may be a credential and is not shown. "
            "If it is a setting, put it back. If it is a credential, put it in a variable whose name ends in "
            "_API_KEY or _PASSWORD, and write ${oc.env:NAME} in its place.",
        )
    return identity


def forbidden_changes(identity: Identity, config: Config) -> list[str]:
    """Return the dotted keys in which the recipe differs from a stored run's, and may not on a resume."""
    old = _comparable_recipe(identity, config)
    new = with_defaults(stored_recipe(config))
    _allow_for_equivalents(identity, config, old, new)
    return [*map(dotted, _changes(old, new)), *_changed_guesses(identity, config)]


def _allow_for_equivalents(
    identity: Identity, config: Config, old: dict[str, Any], new: dict[str, Any]
) -> None:
    """Put the `new` recipe's values into the `old` one, where the two mean the same."""
    for then, now in zip(old.get("rewards", ()), new.get("rewards", ()), strict=False):
        if isinstance(then, dict) and _label(then) in RESERVED_LABELS:  # it was allowed then
            then["name"] = now["name"]
        # The default was 0, which cannot be told from a 0 that was asked for.
        if identity.format < 3 and then["on_error"] == 0 and now["on_error"] == "auto":
            then["on_error"] = "auto"
        if identity.format < 3 and then["judge"]:
            then["judge"]["literal_braces"] = True
    for key, value in ADDED_KEYS.items() if identity.format < 3 else ():
        *section, name = key.split(".")
        with suppress(LookupError, TypeError):  # of a section that the recipe lacks
            if at(new, (*section, name)) == value:
                at(old, tuple(section))[name] = value
    # Writing down what the run chose for itself changes nothing.
    if identity.commit in (None, config.revision):
        old["revision"] = new["revision"]
    if config.trainer.precision == identity.precision and old["trainer"]["precision"] == "auto":
        old["trainer"]["precision"] = identity.precision


def check_steps(identity: Identity, folder: Path, reached: int, steps: int) -> None:
    """Refuse a run that is past `steps`, or that has finished and left nothing to resume from."""
    if reached > steps:
        raise _refusal(folder, f"is at step {reached} already. Set steps to at least that.")
    if identity.finished is not None and not (folder / f"checkpoints/step_{identity.finished}").exists():
        raise _refusal(folder, f"finished at step {identity.finished} without a checkpoint.")


def check_inputs(identity: Identity, folder: Path, config: Config, inputs: Fingerprints) -> Edits:
    """Refuse other data or another model than the run began with, and return the edits that it allows."""
    has_other_rows = identity.rows and identity.rows != inputs.rows(identity.format)
    if has_other_rows or identity.data not in (None, inputs.first_batch):
        raise _refusal(folder, "was begun with other data or another tokenizer. Put them back to use it.")
    # Each start loads the model again, as the reference, as LoRA's base and for its architecture.
    if identity.model_files not in (None, inputs.model_files) or identity.commit not in (None, inputs.commit):
        then = identity.model_files or {}
        now = inputs.model_files or {}
        changed = sorted(name for name in then | now if then.get(name) != now.get(name))
        raise _refusal(
            folder,
            f"was begun with another model: in {identity.recipe['model']}, {', '.join(changed[:3])} changed. "
            "Put that model back to use it.",
        )
    return Edits(
        code=edited(identity, inputs.scoring | inputs.learning),
        scorers=edited(identity, inputs.scoring),
        evaluation=evaluation_changes(identity, config, inputs.eval_rows) if identity.recipe else [],
    )


def has_finished(config: Config, earlier: Identity) -> bool:
    """Return whether the stored run has finished, and this recipe asks for no further step."""
    if earlier.finished is None:
        return False
    logged = journal.all_metrics(Path(str(config.output_dir)))
    return earlier.finished >= config.steps or bool(out_of_patience(config, logged, earlier.comparable_from))


def is_the_result(config: Config, earlier: Identity, inputs: Fingerprints) -> bool:
    """Return whether a finished run is what this recipe would give. Refuse it if it cannot go on."""
    folder = Path(str(config.output_dir)).absolute()
    if (earlier.finished or 0) > config.steps:
        raise _refusal(folder, f"is at step {earlier.finished} already. Set steps to at least that.")
    edits = check_inputs(earlier, folder, config, inputs)
    changed = edits.code + edits.evaluation
    if changed and earlier.finished == config.steps:
        raise _refusal(
            folder,
            f"has finished, and {changed[0]} has changed since. To train on with the change, raise steps. To "
            "score the run's model again, use `forge-rl eval`.",
        )
    if changed:
        return False  # `eval.patience` had stopped it, and now counts afresh
    if has_other_goal(earlier, config):
        raise _refusal(
            folder,
            "has finished, and did not choose its best model by this `checkpoint.best` and `best_is`. Put "
            "them back, or raise steps to choose among later models.",
        )
    warn_of_unchecked_settings(earlier, config)
    log.info(f"The run in {folder} has finished, at step {earlier.finished}.")
    return True


def has_other_goal(identity: Identity, config: Config) -> bool:
    """Return whether the recipe chooses its best model by another metric or direction than the run has."""
    stored = with_defaults(identity.recipe)["checkpoint"]
    if identity.format < 3 and stored["best"] is None and config.checkpoint.best == "auto":  # two defaults
        return False
    checkpoint = config.checkpoint.model_copy(update={key: stored[key] for key in ("best", "best_is")})
    stored_goal = config.model_copy(update={"checkpoint": checkpoint}).checkpoint_goal()
    return config.checkpoint_goal() not in (None, stored_goal)


def edited(identity: Identity, fingerprints: dict[str, str]) -> list[str]:
    """Return the files, functions and models whose fingerprints are not those that the run has stored."""
    names = [name for name, now in fingerprints.items() if identity.code.get(name, now) != now]
    for name, then in identity.imported.items():
        with suppress(OSError):  # a file that is gone is no longer imported
            if name not in names and checksum(Path(name)) != then:
                names.append(name)
    return names


def guessed_credentials(identity: Identity, config: Config) -> dict[str, str]:
    """Return a digest of each value that the run hides only on a guess, by key."""
    values = config.origin.secrets.guessed(config.model_dump(mode="json"))
    return {dotted(key): _short_digest(identity, text) for key, text in values.items()}


def warn_of_unchecked_settings(identity: Identity, config: Config) -> None:
    """Warn of the settings for which a run of format 2 has stored an expression, and not its value."""
    if identity.format != 2:
        return
    new = stored_recipe(config)
    keys = [key for key, text in texts_in(identity.recipe) if "${oc.env" in text and not _may_change(key)]
    guesses = config.origin.secrets.guessed(config.model_dump(mode="json"))
    settings = [dotted(key) for key in keys if key in guesses or not concealed_names([_json(new, key)])]
    if settings:
        log.warning(
            f"This run did not store what the environment gave for {', '.join(settings)}, so a change cannot "
            "be seen. Check that each is still what the run was trained with."
        )


def warn_of_stored_credentials(identity: Identity, config: Config) -> None:
    """Warn where a run of format 1 or 2 has stored a value, and the recipe has a credential."""
    if identity.format >= 3:
        return
    keys = []
    for key, text in texts_in(stored_recipe(config)):
        with suppress(LookupError, TypeError):
            stored = at(identity.recipe, key)
            is_value = isinstance(stored, str) and stored != text and "${" not in stored
            if is_value and concealed_names([text]):
                keys.append(dotted(key))
    if keys:
        log.warning(
            f"This run had stored the value of {', '.join(keys)}. It is now gone from run.json and "
            "config.yaml, but trackers and copies of the folder still hold it. Rotate it."
        )


def _refusal(folder: Path, cause: str) -> OtherRunError:
    remedy = "To start again, set output_dir to a new folder."
    saved = [path for path in (folder / "model", *newest_first(folder)) if (path / "config.json").is_file()]
    if saved:
        newest = max(saved, key=lambda path: path.stat().st_mtime)
        override = shlex.quote(f"model={newest}")
        remedy = f"To start a new run from its weights, pass {override} and a new output_dir."
    return OtherRunError(f"The run in {folder} {cause} {remedy}", key="output_dir")


def _comparable_recipe(identity: Identity, config: Config) -> dict[str, Any]:
    """Return a run's recipe as it would be stored today. With the defaults, a newer key is no change."""
    recipe = identity.recipe
    if stored_lora(identity):
        recipe = recipe | {"trainer": recipe["trainer"] | {"lora": stored_lora(identity)}}
    if identity.format == 2:  # it stored expressions for settings too, whose values are lost
        recipe = config.origin.secrets.reveal(recipe)
    return dict(with_defaults(config.origin.secrets.conceal(recipe)))


def evaluation_changes(identity: Identity, config: Config, eval_rows: str | None) -> list[str]:
    """Return what makes the recipe's evaluations differ from those that the run has made."""
    old = _comparable_recipe(identity, config)
    new = with_defaults(stored_recipe(config))
    changed = [
        dotted((*section, key))
        for section in [
            ("eval",),
            *(("tasks", name, "eval") for name in config.tasks if name in old["tasks"]),
        ]
        for key in _EVALUATION_KEYS
        if any(_changes(at(old, section).get(key), at(new, section).get(key), (key,)))
    ]
    if not changed and identity.eval_rows not in (None, eval_rows):
        return ["the evaluation's data"]
    return changed


def _has_trained(folder: Path) -> bool:
    has_saved = any(folder.glob("checkpoints/step_*")) or (folder / "model").exists()
    return has_saved or journal.last_step(folder) > 0


def _label(reward: dict[str, Any]) -> str:
    """Return a stored reward's name in metrics, where that is its own, its function's or its model's."""
    return str(reward["name"] or re.split("[:/]", str(reward["function"] or reward["model"]))[-1])


def _changed_guesses(identity: Identity, config: Config) -> list[str]:
    """Return the keys whose value has changed, and was or is hidden only on a guess."""
    recipe = config.model_dump(mode="json")
    concealed = stored_recipe(config)
    guesses = config.origin.secrets.guessed(recipe)
    old_guesses = config.origin.secrets.guessed(identity.recipe)  # which formats 1 and 2 stored as they were
    stored = dict(leaves_of(identity.recipe))
    changed = []
    for key, value in leaves_of(recipe):
        is_sure = key not in guesses and at(concealed, key) != value
        if is_sure or _may_change(key):
            continue
        now = guesses.get(key, str(value))
        then = old_guesses.get(key, str(stored.get(key)))
        if dotted(key) in identity.guessed:
            has_changed = identity.guessed[dotted(key)] != _short_digest(identity, now)
        else:
            is_known = key in old_guesses or not ("${" in then or concealed_names([then]))
            has_changed = (key in guesses or key in old_guesses) and is_known and then != now
        if has_changed:
            changed.append(dotted(key))
    return changed


def _short_digest(identity: Identity, text: str) -> str:
    """Return a digest that shows a change. It is salted, slow and short, so as to betray no password."""
    data = text.encode(errors="surrogatepass")
    return hashlib.scrypt(data, salt=identity.wandb_id.encode(), n=2**14, r=8, p=1, dklen=3).hex()


def _may_change(key: Key) -> bool:
    key = within_task(key)
    # Of a mixed or an evaluation set, as of `data`. The rows' digests show whether the text is the same.
    if key[-1:] == ("encoding",) and key[:-2] in (("data", "mix"), ("sets",)):
        return True
    sections = (dotted(key[: end + 1]) for end in range(len(key)))
    return any(_ENTRY.sub(r"\1.*", section) in MAY_CHANGE for section in sections)


def _changes(old: Any, new: Any, key: Key = ()) -> Iterator[Key]:
    """Yield the keys at which two recipes differ, and may not."""
    if old == new or _may_change(key):
        return
    if (
        isinstance(old, list)
        and isinstance(new, list)
        and (len(old) == len(new) or within_task(key) == ("rewards",))
    ):
        old = dict(enumerate(old))
        new = dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _changes(old.get(name), new.get(name), (*key, name))
    elif not same_but_for_credentials(key, old, new):
        yield key


def _json(recipe: dict[str, Any], key: Key) -> str:
    try:
        return json.dumps(at(recipe, key))
    except (LookupError, TypeError):
        return "null"

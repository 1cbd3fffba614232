"""The longest prompt that a recipe allows, and the lengths of the trainer's rows."""

from math import ceil
from typing import Any

from forge_rl.config import ROW_MULTIPLE, ClusterConfig, Config, row_multiple
from forge_rl.errors import SetupError
from forge_rl.models import loading

# A group that spans several rows repeats its prompt in each. This share of a row is left for the rest.
_LEAST_USEFUL = 0.88
_SHORTEST_ROW = 384  # that is worth compiling beside a longer one
# What an environment or an agent may add to the longest row, where the recipe sets no limit. Its prompts
# cannot be measured ahead, and rows as long as the whole context would seldom fit in memory.
ADDED_BY_EPISODES = 1024


def whole_blocks(tokens: int) -> int:
    return ceil(tokens / ROW_MULTIPLE) * ROW_MULTIPLE


def prompt_limit(config: Config, unset: int) -> int:
    """Return the recipe's highest limit on a prompt, with `unset` for each set that has none.

    For SFT and DPO, a prompt counts with its reply.
    """
    sets = [data for task in config.by_task().values() for data in task.data_sets().values()]
    limits: list[int | None] = [getattr(data, config.limit_name) for data in sets]
    return max(limit or unset for limit in limits)


def prompt_room(config: Config, model_config: Any, unset: int) -> int:
    """Return `prompt_limit`, or less where the model's context or a row has no room for that."""
    bounds = loading.context_of(model_config), loading.rope_switch_of(model_config), config.trainer.row_tokens
    rooms = [bound - config.new_tokens for bound in bounds if isinstance(bound, int)]
    return min([prompt_limit(config, unset), *(room for room in rooms if room > 0)])


def row_lengths(config: Config, longest_prompt: int, efficient: int) -> list[int]:
    """Return the best length of a row, and then shorter ones for a device that lacks the memory.

    Each holds whole completions of the greatest length with their prompts, so that a row is full even if
    every completion is cut off. About `efficient` tokens keep the device busy.
    """
    layout = (config.cluster or ClusterConfig()).trainer
    efficient *= layout.context_parallel
    ranks = layout.replicas * layout.shards
    if config.trainer.row_tokens != "auto":
        _check_row(config, config.trainer.row_tokens, longest_prompt)
        lengths = [config.trainer.row_tokens]
    elif config.is_offline:
        lengths = _for_examples(config, longest_prompt, efficient, ranks)
    else:
        lengths = _for_groups(config, longest_prompt, efficient, ranks)
    multiple = row_multiple(layout.context_parallel)
    return sorted({tokens + -tokens % multiple for tokens in lengths}, reverse=True)


def shorter_rows(config: Config, sequence_tokens: int, row_tokens: int) -> tuple[int, ...]:
    """Return further lengths to compile, for rows that would hold much padding.

    Each adds to the warm-up, and only an update's last rows are far from full. So few rows get more lengths.
    """
    layout = (config.cluster or ClusterConfig()).trainer
    if layout.expert_parallel > 1:
        # Ranks must exchange tokens in one order, and graphs for different lengths need not have that.
        return ()
    if config.is_offline:
        tokens = config.trainer.batch_size * sequence_tokens
    else:
        group = sequence_tokens + (config.largest_group - 1) * config.new_tokens
        tokens = config.rollout.prompts_per_step * group // config.trainer.minibatches
    rows = tokens / (row_tokens * layout.replicas * layout.shards)  # of one rank in one update, at most
    if config.trainer.row_tokens != "auto" or rows > 16:
        return ()
    multiple = row_multiple(layout.context_parallel)
    shares = (0.8, 0.5) if rows <= 4 else (0.6,)
    lengths = {round(share * row_tokens / multiple) * multiple for share in shares}
    return tuple(sorted((each for each in lengths if _SHORTEST_ROW <= each < row_tokens), reverse=True))


def _check_row(config: Config, tokens: int, longest_prompt: int) -> None:
    needed = longest_prompt + config.new_tokens
    content = f"prompt ({longest_prompt}) and rollout.max_new_tokens ({config.new_tokens})"
    remedy = f"Set it to {whole_blocks(needed)} or auto"
    if config.is_offline:
        needed = longest_prompt
        content = f"example ({needed})"
        remedy = f"Set it to {whole_blocks(needed)} or auto, or drop longer rows with data.max_tokens"
    if tokens < needed:
        raise SetupError(
            f"A row of {tokens} tokens cannot hold the longest {content}. {remedy}.", "trainer.row_tokens"
        )


def _for_groups(config: Config, longest_prompt: int, efficient: int, ranks: int) -> list[int]:
    """Return lengths that hold an even part of a group, or whole groups."""
    rollout = config.rollout
    group = config.largest_group

    def length(completions: int) -> int:
        return ceil(completions / group) * longest_prompt + completions * config.new_tokens

    shares = config.trainer.minibatches * ranks
    own = ceil(rollout.prompts_per_step * group / shares)  # one rank's completions in one update
    parts_of_group = [count for count in range(1, min(group, own)) if group % count == 0]
    for best in parts_of_group:
        useful = best * length(group) / group
        if useful >= efficient and useful >= _LEAST_USEFUL * length(best):
            break
    else:
        # Whole groups, in rows of equal size, so that no last row is mostly padding.
        rows = ceil(length(own) / efficient)
        best = min(own, group * ceil(ceil(own / group) / rows))
    counts = [count for count in (*parts_of_group, *range(group, best, group)) if count < best]
    return [length(count) for count in (*counts, best)]


def _for_examples(config: Config, longest: int, efficient: int, ranks: int) -> list[int]:
    """Return lengths for SFT and DPO. A step's last row is about half empty, so short rows waste less."""
    whole = longest * (2 if config.algorithm.trains_on_pairs else 1)
    own = whole * ceil(config.trainer.batch_size / ranks)
    best = max(whole, min(own // 2, efficient // 2), min(own // 32, efficient))
    return [best, whole, longest]

"""The reward function of brief_answers.yaml."""

import forge_rl


def brevity(sample: forge_rl.Sample) -> float:
    return 1 / sample.completion_tokens

"""Files and data sets in, tokenised prompts out, in an order that needs no cursor."""

from forge_rl.data.prompts import Prompts, load_prompts

__all__ = ["Prompts", "load_prompts"]

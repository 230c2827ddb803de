"""Whether data is read as chats to learn from, or as prompts to answer."""

from contextlib import suppress
from itertools import islice

from mcore_rl.data.chat import Columns, is_prompt_only
from mcore_rl.data.parsing import parse_row
from mcore_rl.data.problems import BadRow
from mcore_rl.data.sources import find_sources
from mcore_rl.recipe import Recipe

ROWS_TO_TELL = 100


def holds_prompts(recipe: Recipe, files: str | list[str]) -> bool:
    """It does if the recipe sets a key of RL's, or if the first rows are all laid out for RL alone."""
    if recipe.asks_for_rl:
        return True
    verdicts = []
    for raw in islice(find_sources(files)[0].rows(), ROWS_TO_TELL):
        with suppress(BadRow):  # loading reports it
            verdicts.append(is_prompt_only(Columns(parse_row(raw.text), recipe.data.columns)))
    return bool(verdicts) and all(verdicts)

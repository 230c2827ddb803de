"""What a recipe's episodes are played against: its environment or tools, and its rewards."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import chain

from mcore_rl.bridges.source import Source
from mcore_rl.data.dataset import PromptDataset, load_prompts
from mcore_rl.data.images import ImageReader
from mcore_rl.data.renderer import Renderer
from mcore_rl.data.sources import Files
from mcore_rl.inference.engine import most_positions
from mcore_rl.inference.pool import Engines
from mcore_rl.recipe import DataConfig, RewardConfig, RolloutConfig
from mcore_rl.rewards.scorer import Scorer
from mcore_rl.rollout.environment import Environment
from mcore_rl.rollout.parser import TurnParser
from mcore_rl.rollout.tools.toolbox import Toolbox, load_tools
from mcore_rl.rollout.worker import RolloutWorker
from mcore_rl.utils.user_code import resolve
from mcore_rl.utils.watchdog import Watchdog


class Task:
    def __init__(self, rollout: RolloutConfig, reward: RewardConfig, keeps_chats: bool = False) -> None:
        """Imports the user's files. With `keeps_chats`, each episode also comes as a row for SFT."""
        self._config, self._keeps_chats, self.scorer = rollout, keeps_chats, Scorer(reward)
        self._environment: Callable[[], Environment] = Environment
        if rollout.environment:
            self._environment = resolve("rollout.environment", rollout.environment, {})
        self._tools = load_tools(rollout.tools) if rollout.tools else []

    def load_prompts(self, files: Files, renderer: Renderer, data: DataConfig, answers: bool = False) -> PromptDataset:
        """The tools' schemas are part of every prompt."""
        schemas = [tool.legacy_schema if renderer.legacy else tool.schema for tool in self._tools]
        return load_prompts(files, renderer, data, schemas or None, answers)

    def prepare(self, datasets: Iterable[PromptDataset], renderer: Renderer, source: Source) -> int:
        """Checks the ground truths and the parsers. Returns the most tokens that an episode can have."""
        config, datasets = self._config, list(datasets)
        self.scorer.check(chain(*datasets))
        self._parser(renderer)
        context = max(data.longest for data in datasets) + config.max_new_tokens
        if config.environment:  # it may begin with a longer chat than the row's
            allowed = datasets[0].data.max_length + config.max_new_tokens
            context = max(context, min(allowed, most_positions(source, context)))
        return context

    def worker(self, pool: Engines, renderer: Renderer, data: DataConfig, stack: ExitStack) -> RolloutWorker:
        """Returns a worker that lasts until `stack` closes."""
        stack.callback(self.scorer.close)
        watchdog = Watchdog(pool.loop)
        stack.callback(watchdog.close)
        environment, parser = self._environment, self._parser(renderer)
        if self._tools and parser:
            environment = partial(Toolbox, self._tools, self._config, parser)
        images = ImageReader(renderer.folder, data.max_pixels, data.fetch_images)
        parts = renderer, images, parser, self.scorer, environment, watchdog
        return RolloutWorker(pool, *parts, data.max_length, self._keeps_chats)

    def _parser(self, renderer: Renderer) -> TurnParser | None:
        """Returns None if no turn has to be read, as vLLM is slow to import."""
        if not (self._tools or self._config.environment or self._keeps_chats or self.scorer.reads_turns):
            return None
        return TurnParser(renderer.tokenizer, self._config, [tool.schema for tool in self._tools])

"""What a recipe's episodes are played against: its environments, tools or agents, and its rewards."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import chain

from mcore_rl.bridges.source import Source
from mcore_rl.data.dataset import PromptDataset, load_prompts
from mcore_rl.data.images import ImageReader
from mcore_rl.data.renderer import Renderer
from mcore_rl.data.sources import Files
from mcore_rl.errors import suggest
from mcore_rl.inference.engine import most_positions
from mcore_rl.inference.pool import Engines
from mcore_rl.recipe import DataConfig, RewardConfig, RolloutConfig
from mcore_rl.rewards.scorer import Scorer
from mcore_rl.rollout.agents.function import load_agent
from mcore_rl.rollout.agents.play import AgentPlay
from mcore_rl.rollout.environment import Environment
from mcore_rl.rollout.parser import Parsers, TurnParser
from mcore_rl.rollout.play import Play, Stage
from mcore_rl.rollout.tools.toolbox import Toolbox, WithTools, load_tools, offered_tools
from mcore_rl.rollout.turns import EnvironmentPlay
from mcore_rl.rollout.worker import RolloutWorker
from mcore_rl.utils.logs import log
from mcore_rl.utils.user_code import resolve
from mcore_rl.utils.watchdog import Watchdog


class _Setting:
    """The user's code for one data source."""

    def __init__(self, config: RolloutConfig) -> None:
        self.config, self.tools = config, load_tools(config.tools) if config.tools else []
        self.environment = resolve("rollout.environment", config.environment, {}) if config.environment else None
        self.agent = load_agent(config.agent) if config.agent else None

    def parser(self, renderer: Renderer, reads_turns: bool) -> TurnParser | None:
        """Returns None if no turn has to be read, as vLLM is slow to import."""
        if not (self.tools or self.environment or self.agent or reads_turns):
            return None
        return TurnParser(renderer.tokenizer, self.config, [tool.schema for tool in self.tools])

    def environment_play(self, parser: TurnParser | None) -> Callable[..., Play]:
        make: Callable[[], Environment] = self.environment or Environment
        if self.tools and parser:
            make = partial(Toolbox, self.tools, self.config, parser)
            make = partial(WithTools, self.environment, make) if self.environment else make
        return partial(EnvironmentPlay, make_environment=make, parser=parser)


class Task:
    def __init__(self, rollout: RolloutConfig, reward: RewardConfig, keeps_chats: bool = False) -> None:
        """Imports the user's files. With `keeps_chats`, each episode also comes as a row for SFT."""
        self._config, self._keeps_chats, self.scorer = rollout, keeps_chats, Scorer(reward)
        self._settings = dict(zip([None, *rollout.by_source], map(_Setting, rollout.variants), strict=True))
        self._reads_turns = keeps_chats or self.scorer.reads_turns

    def load_prompts(self, files: Files, renderer: Renderer, data: DataConfig, answers: bool = False) -> PromptDataset:
        """The tools' schemas are part of every prompt."""
        return load_prompts(files, renderer, data, answers=answers, **offered_tools(self._config, renderer.legacy))

    def prepare(self, datasets: Iterable[PromptDataset], renderer: Renderer, source: Source) -> int:
        """Checks the ground truths and the parsers. Returns the most tokens that an episode can have."""
        config, datasets = self._config, list(datasets)
        sources = self.scorer.check(chain(*datasets))
        for name in config.by_source.keys() - sources:
            log.warning(f"rollout.by_source has {name!r}, but no row has that data_source. {suggest(name, sources)}")
        for setting in self._settings.values():
            setting.parser(renderer, self._reads_turns)
        longest = max(data.longest for data in datasets)
        context = max(config.longest_episode(longest), longest + 1)
        if any(one.environment or one.agent for one in config.variants):  # they may begin with longer chats
            allowed = config.longest_episode(datasets[0].data.max_length)
            context = max(context, min(allowed, most_positions(source, context)))
        return context

    def worker(self, pool: Engines, renderer: Renderer, data: DataConfig, stack: ExitStack) -> RolloutWorker:
        """Returns a worker that lasts until `stack` closes."""
        stack.callback(self.scorer.close)
        watchdog = Watchdog(pool.loop)
        stack.callback(watchdog.close)
        if any(setting.agent for setting in self._settings.values()):
            from mcore_rl.rollout.agents.endpoint import Endpoint

            endpoint, parsers = Endpoint(self._config), Parsers(renderer.tokenizer, self._config)
            stack.callback(endpoint.close)
        plays = {
            source: partial(AgentPlay, agent=setting.agent, endpoint=endpoint, parsers=parsers)
            if setting.agent
            else setting.environment_play(setting.parser(renderer, self._reads_turns))
            for source, setting in self._settings.items()
        }
        images = ImageReader(renderer.folder, data.max_pixels, data.fetch_images)
        stage = Stage(pool, renderer, images, data.max_length, self._keeps_chats)
        return RolloutWorker(stage, self._config, lambda source: plays.get(source, plays[None]), self.scorer, watchdog)

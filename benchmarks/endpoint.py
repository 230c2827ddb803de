"""One task of several turns, run in three ways: python -m benchmarks.endpoint MODEL [key=value ...]

It is an Environment, an agent, and a command in a sandbox, which also runs a shell after each turn.

MODEL has random weights, so every turn runs to --turn-tokens. The first step is left out as warm-up.
With --screen, each reply is a screenshot of that size, as in computer use.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.turns import run_all, watching_steps

TASK = Path(__file__).with_name("endpoint_task.py")
PLAYERS = {"environment": f"rollout.environment={TASK}:Desk", "agent": f"rollout.agent={TASK}:agent"}
PLAYERS["command"] = f"rollout.command=python3 {Path(__file__).with_name('shell_agent.py')} {{turns}}"


def measure(options: argparse.Namespace, folder: Path) -> dict[str, float]:
    from mcore_rl.jobs.rl.loop import run_rl
    from mcore_rl.recipe import load_recipe
    from mcore_rl.run.folder import RunFolder
    from mcore_rl.run.steps import Hooks
    from mcore_rl.utils.logs import start_logging

    os.environ["BENCHMARK_TASK"] = json.dumps({"turns": options.turns, "screen": options.screen})
    rows = (json.dumps({"prompt": f"Task {number}."}) + "\n" for number in range(options.batch))
    (folder / "prompts.jsonl").write_text("".join(rows))
    settings = [f"model.path={options.model}", f"data.train={folder}/prompts.jsonl", f"output={folder}/run"]
    settings += [f"train.steps={options.steps}", f"train.batch_size={options.batch}", "train.lr=1e-6"]
    settings += ["rollout.agent_history=ids"]  # one sample an episode, as the environment has
    settings += ["data.enable_thinking=false", "data.max_length=64", f"reward.function={TASK}:reward"]
    settings += [f"rollout.max_turns={options.turns}", f"rollout.max_turn_tokens={options.turn_tokens}"]
    settings += [f"rollout.max_new_tokens={options.context - 64}", f"rollout.images={bool(options.screen)}"]
    start_logging()
    settings.append(PLAYERS[options.only].format(turns=options.turns))
    if options.only == "command":
        settings.append(f"rollout.sandbox_paths=[{TASK.parent}]")
    card: dict[str, float] = {}
    after_step = watching_steps(card, options.steps)
    run_rl(load_recipe(None, [*settings, *options.overrides]), Hooks(after_step, saves=False))
    run = RunFolder(folder / "run")
    steps, episodes = run.metrics()[1:], run.rollouts(options.steps).read_bytes().splitlines()
    names = ["timing_s/step", "timing_s/gen", "timing_s/update_actor", "num_turns/mean", "rollout/logprob_diff_mean"]
    results = {name: fmean(step[name] for step in steps) for name in names} | card
    return results | {"tokens": fmean(len(json.loads(line)["tokens"]) for line in episodes)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--only", choices=PLAYERS)
    parser.add_argument("--screen", type=int, nargs=2, metavar=("WIDTH", "HEIGHT"))
    for name, default in {"steps": 3, "batch": 64, "turns": 4, "turn-tokens": 128, "context": 2048}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if not options.only:
        run_all("benchmarks.endpoint", PLAYERS, together=False)
    with tempfile.TemporaryDirectory() as folder:
        print(options.only, json.dumps({name: round(one, 4) for name, one in measure(options, Path(folder)).items()}))


if __name__ == "__main__":
    main()

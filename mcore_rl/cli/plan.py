import math
import sys
from functools import partial

from mcore_rl.data.problems import plural
from mcore_rl.errors import UserError
from mcore_rl.jobs.drafting import with_drafts
from mcore_rl.jobs.dry_run import DryRun, describe_model
from mcore_rl.jobs.first_checkpoint import from_checkpoint
from mcore_rl.jobs.teachers import teacher_models
from mcore_rl.planning.choice import choose, fp8_remedy
from mcore_rl.planning.engine import EngineEstimate, estimate_engine
from mcore_rl.planning.memory import GIB
from mcore_rl.planning.nodes import Cluster, nodes_spanned
from mcore_rl.planning.plan import Parts, Plan, Planner, total
from mcore_rl.planning.proposals import overrides, propose
from mcore_rl.recipe import Recipe, require
from mcore_rl.run.settings import Job, settled, stored_values


def run(recipe: Recipe, gpus: int, gpu_memory: float, gpus_per_node: int = 8, host_memory: float | None = None) -> int:
    recipe = from_checkpoint(recipe)
    require(recipe, "model.path")
    cluster = Cluster(gpus, gpu_memory * GIB, gpus_per_node, host_memory and host_memory * GIB)
    job: Job = "rl" if recipe.asks_for_rl else "dpo" if recipe.asks_for_dpo else "sft"
    recipe, checks = settled(recipe, job), DryRun(describe_model(recipe.model.path), cluster, job == "rl")
    checks.names(recipe)
    longest = recipe.rollout.longest_episode(recipe.data.max_length) if checks.rl else recipe.data.max_length
    in_pairs = job == "dpo" or recipe.algorithm.pairs  # both answers are in one micro-batch
    planner = Planner(checks.source.model, cluster, longest * (1 + in_pairs), teachers=teacher_models(recipe))
    try:
        fit = partial(choose, planner, checks, stored=stored_values(recipe, job))
        if drafting := with_drafts(recipe, checks.source, True, fit) if checks.rl else None:
            recipe = recipe.unless_set({key: drafting.get(key) for key in ("rollout.draft_tokens", "train.mtp_loss")})
        chosen = drafting or fit(recipe) or recipe
        resolved, spec = checks.layout(chosen), checks.engine(chosen)
    except UserError:
        if proposals := propose(planner, checks, recipe):  # there are none if the layout is not what is wrong
            _list(proposals, recipe, gpus)
        raise
    plan = planner.plan(resolved, estimate_engine(spec, cluster.gpu_bytes) if spec else None)
    _show(plan, recipe, cluster)
    proposals = propose(planner, checks, recipe) or ([] if plan.problems else [plan])  # a run tries more settings
    _list(proposals, recipe, gpus)
    if plan.problems:
        remedy = [] if proposals else fp8_remedy(planner, checks, recipe)
        print("\nThe recipe does not fit.", *plan.problems, *remedy, file=sys.stderr)
        return 1
    print(f"\nThe recipe fits, with {1 - plan.peak / cluster.gpu_bytes:.0%} of the trainer's fullest GPU to spare.")
    return 0


def _list(proposals: list[Plan], recipe: Recipe, gpus: int) -> None:
    print("Layouts that fit, the likely fastest first:" if proposals else f"No layout fits on {gpus} such GPUs.")
    for one in proposals:
        notes = "; ".join([f"host {total(one.host) / GIB:.0f} GiB a node", *_crossings(one)])
        print(f"  {one.peak / GIB:5.1f} GiB  {overrides(one.recipe, recipe)}\n{'':13}({notes})")


def _show(plan: Plan, given: Recipe, cluster: Cluster) -> None:
    nodes, crossings = plural(len(cluster.nodes), "node"), _crossings(plan)
    method = "RL" if plan.engine else "DPO" if given.asks_for_dpo else "SFT"
    print(f"{method} on {nodes} with {overrides(plan.recipe, given)}")
    print(f"{'; '.join(crossings) or 'Every TP, CP and EP group stays inside a node'}.\n")
    if plan.engine and (drafts := plan.recipe.rollout.draft_tokens):
        print(f"The MTP head drafts up to {drafts} tokens{', and is trained' if plan.recipe.train.mtp_loss else ''}.\n")
    _table("GPU, GiB", plan.phases, "fullest rank")
    if plan.recipe.train.recompute == "auto":
        print(f"The longest micro-batch recomputes {plan.recomputed:.0%} of the mixers and MLPs.\n")
    _table("Host, GiB", {"node": plan.host}, "fullest node")
    if plan.save_copy:
        print(f"A save goes on in the background if a node has room for a copy of {plan.save_copy / GIB:.1f} GiB.\n")
    if plan.engine:
        _table(f"{plan.recipe.rollout.engine_name}, GiB", {"GPU": plan.engine.gpu}, "awake")
        _show_concurrency(plan.recipe, plan.engine, len(plan.arrangement.engines))


def _show_concurrency(recipe: Recipe, engine: EngineEstimate, engines: int) -> None:
    kv, states = (blocks * engine.block_bytes / 2**20 for blocks in (engine.kv_blocks, engine.state_blocks))
    print(
        f"On each GPU a sequence of {engine.context} tokens takes {kv:.1f} MiB of KV cache, in blocks of "
        f"{engine.block_tokens} tokens{f', and {states:.1f} MiB of recurrent states' if states else ''}.\n"
        f"An engine has room for {engine.sequences} such sequences, and runs at most {engine.max_sequences} at once. "
        f"With {plural(engines, 'engine')} of {plural(recipe.rollout.ranks, 'GPU')}, a step gives each "
        f"{math.ceil(recipe.train.batch_size * recipe.rollout.n / engines)}.\n"
    )


def _table(title: str, columns: dict[str, Parts], sum_name: str) -> None:
    names = sorted(dict.fromkeys(name for parts in columns.values() for name in parts), key="reserve".__eq__)
    rows = {name: [parts.get(name, 0) for parts in columns.values()] for name in names}
    print(f"{title:<16}" + "".join(f"{name:>8}" for name in columns))
    for name, sizes in (rows | {sum_name: [total(parts) for parts in columns.values()]}).items():
        print(f"{name:<16}" + "".join(f"{size / GIB:8.1f}" for size in sizes))
    print()


def _crossings(plan: Plan) -> list[str]:
    spans = nodes_spanned(plan.recipe, plan.arrangement)
    return [f"{name} spans {count} nodes" for name, count in spans.items() if count > 1]

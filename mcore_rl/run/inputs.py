"""A run's model and data, with everything checked that can be before a worker starts."""

from contextlib import suppress
from dataclasses import dataclass, replace

from mcore_rl.bridges.formats import open_model
from mcore_rl.bridges.source import VISION, Source
from mcore_rl.data.dataset import Dataset
from mcore_rl.data.held_out import Load, report_overlap, training_rows, validation_rows
from mcore_rl.data.renderer import Renderer
from mcore_rl.errors import UserError
from mcore_rl.model.additions import choose_lora, require_mtp
from mcore_rl.recipe import Recipe
from mcore_rl.recipe.layout import check_fp8, resolve_layout
from mcore_rl.utils.logs import log


@dataclass
class Inputs[D: Dataset]:
    recipe: Recipe
    """With its layout resolved."""
    source: Source
    renderer: Renderer
    train: D
    val: D | None

    @property
    def datasets(self) -> list[D]:
        return [data for data in (self.train, self.val) if data]

    @property
    def has_images(self) -> bool:
        return self.recipe.rollout.images or any(data.has_images for data in self.datasets)


def read_inputs[D: Dataset](
    recipe: Recipe, load: Load[D], devices: int | None, legacy_fingerprint: str | None = None
) -> Inputs[D]:
    """`legacy_fingerprint` is that of the data of a run which release 0.1.0 began, and which is being resumed."""
    source = open_model(recipe.model.path)
    recipe = checked_for_training(recipe, source, devices)
    renderer, train = _training_data(recipe, source, load, legacy_fingerprint)
    if val := validation_rows(load, renderer, recipe.data) if recipe.data.val else None:
        report_overlap(train, val)
    inputs = Inputs(recipe, source, renderer, train, val)
    if inputs.has_images and not source.has(VISION):
        raise UserError(f"There are images, but the model in {source.folder} has no vision tower.")
    return inputs


def checked_for_training(recipe: Recipe, source: Source, devices: int | None) -> Recipe:
    recipe = replace(recipe, parallel=resolve_layout(recipe.parallel, source.model, devices))
    if recipe.model.fp8:
        check_fp8(recipe.parallel.tp, source.model, recipe.model.backend)
    if recipe.train.freeze_router and not source.model.moe:
        raise UserError("train.freeze_router is set, but the model has no router.")
    if recipe.train.router_aux_loss and not source.model.moe:
        raise UserError("train.router_aux_loss is set, but the model has no router. Set it to 0.")
    if recipe.train.vision_tower == "trained" and not source.has(VISION):
        raise UserError(f"train.vision_tower is trained, but the model in {source.folder} has no such tower.")
    if recipe.train.mtp_loss:
        require_mtp(source, "train.mtp_loss")
    lora = choose_lora(recipe.lora, source.rules)
    if lora and lora.folder:  # Ray's actors may have another working directory
        recipe = replace(recipe, lora=replace(recipe.lora, path=str(lora.folder)))
    return recipe


def load_renderer(recipe: Recipe, source: Source, legacy: bool = False) -> Renderer:
    renderer = Renderer.load(source.folder, recipe.data, recipe.model.trust_remote_code, legacy, needs_template=False)
    if renderer.vocab_size > source.model.vocab_size:
        raise UserError(
            f"The tokenizer in {source.folder} has {renderer.vocab_size} ids, but the model only "
            f"{source.model.vocab_size} embeddings. Use the model's own tokenizer, or resize the embeddings first."
        )
    return renderer


def _training_data[D: Dataset](
    recipe: Recipe, source: Source, load: Load[D], legacy_fingerprint: str | None
) -> tuple[Renderer, D]:
    """Reads the data by today's rules, unless only the earlier ones give the tokens that the run has trained on."""

    def read(legacy: bool) -> tuple[Renderer, D]:
        renderer = load_renderer(recipe, source, legacy)
        return renderer, training_rows(load, renderer, recipe.data)

    if legacy_fingerprint is None:
        return read(legacy=False)
    with suppress(UserError):
        if (current := read(legacy=False))[1].fingerprint == legacy_fingerprint:
            return current
    if (earlier := read(legacy=True))[1].fingerprint == legacy_fingerprint:
        log.warning(
            "This run began under a release that misread some of its rows, or split their text otherwise than the "
            "model's tokenizer.json does. It goes on with the same tokens. To train on the corrected ones, which "
            "`mcore-rl data` shows, start a new run from this one's weights."
        )
    return earlier

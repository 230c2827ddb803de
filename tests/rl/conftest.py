import pytest

from mcore_rl import Sampler
from mcore_rl.data.renderer import Renderer
from mcore_rl.recipe import load_recipe
from mcore_rl.toy.tokenizer import write_tokenizer
from tests.rl.helpers import Command


@pytest.fixture(scope="session")
def renderer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(folder)
    return Renderer.load(folder, load_recipe().data)


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The finished demo: its folder, and the command."""
    folder = tmp_path_factory.mktemp("demo")
    return folder, Command("demo", "--output", folder).finish()


@pytest.fixture(scope="module")
def sampler(toys):
    with Sampler(load_recipe(None, [f"model.path={toys('short')}", "data.max_length=512"])) as sampler:
        yield sampler

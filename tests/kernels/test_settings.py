import os
import subprocess
import sys

import pytest

COMPILES = """
import mcore_rl.kernels
import tilelang
import tilelang.language as T


@T.prim_func
def one(x: T.Tensor((1,), "float32")):
    with T.Kernel(1):
        x[0] = 1


tilelang.compile(one, target="c", execution_backend="cython")
"""


@pytest.mark.full
@pytest.mark.parametrize("asked", [False, True])
def test_tilelang_names_the_kernels_that_it_compiles_only_if_asked(tmp_path, asked):
    (tmp_path / "compiles.py").write_text(COMPILES)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TILELANG_")}
    environment |= {"TILELANG_CACHE_DIR": str(tmp_path)} | ({"TILELANG_PRINT_ON_COMPILATION": "1"} if asked else {})
    done = subprocess.run([sys.executable, tmp_path / "compiles.py"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert ("TileLang" in done.stdout + done.stderr) == asked


CACHES = """
from mcore_rl import Trainer
from flash_attn.cute import cache_utils
import quack.cache

print(cache_utils.CUTE_DSL_CACHE_ENABLED, cache_utils.CUTE_DSL_CACHE_DIR, quack.cache.CACHE_DIR)
"""


def test_compiled_kernels_are_kept_in_the_home_folder(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("FLASH_", "QUACK_"))}
    found = subprocess.check_output(
        [sys.executable, "-c", CACHES], env=environment | {"HOME": str(tmp_path)}, text=True
    )
    assert found.split()[-3:] == ["True", f"{tmp_path}/.cache/flash-attention", f"{tmp_path}/.cache/quack"]

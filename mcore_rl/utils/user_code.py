"""Functions and classes that a recipe names: built in, or in a file of the user's."""

import hashlib
import sys
import traceback
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

from mcore_rl.errors import UserError, suggest


def resolve(key: str, name: str, built_in: Mapping[str, Any], default: str | None = None) -> Any:
    """What `name`, the value of recipe key `key`, stands for. `default` is taken from a file named on its own."""
    if name in built_in:
        return built_in[name]
    file, _, attribute = name.rpartition(":")
    if name.endswith(".py") and default:
        file, attribute = name, default
    if not file:
        known = f"one of {', '.join(built_in)} or " if built_in else ""
        raise UserError(
            f"{key} is {name!r}, but must be {known}path/to/file.py:name. {suggest(name, built_in)}".strip()
        )
    module = _import_file(key, Path(file).expanduser().absolute())
    if not hasattr(module, attribute):
        public = [name for name in vars(module) if not name.startswith("_")]
        raise UserError(f"{key}: {file} defines no {attribute}. {suggest(attribute, public)}".strip())
    return getattr(module, attribute)


def absolute(name: str) -> str:
    """The same name for a process with another working directory."""
    file, _, attribute = name.rpartition(":")
    return f"{Path(file).expanduser().absolute()}:{attribute}" if file else name


def describe(error: BaseException) -> str:
    """An exception from user code on one line, with the last place in that code that it passed through."""
    ours = (str(Path(__file__).parents[1]), sys.base_prefix, sys.prefix, "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {repr(str(error))[1:-1][:500]}{place}"


def _import_file(key: str, path: Path) -> ModuleType:
    name = "user_" + hashlib.sha256(bytes(path)).hexdigest()[:12]
    if name in sys.modules:
        return sys.modules[name]
    if not path.is_file():
        raise UserError(f"{key}: there is no file {path}.")
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that it can import its neighbours
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise UserError(f"{key}: {path} fails on import, with {describe(error)}") from None
    return module

"""Find the builder's class in a local script."""

import importlib
import inspect
import os
import sys
from pathlib import Path

import datasets
from huggingface_hub import cached_assets_path

from tokpack.core.errors import TokpackError, listing
from tokpack.identity.hashing import digest, sha256


def find_script(path: str | os.PathLike[str]) -> type[datasets.DatasetBuilder] | None:
    """None where `path` is no local script."""
    script = Path(path).expanduser()
    if script.is_dir():
        script /= f"{script.resolve().name}.py"
    elif script.suffix == ".py" and not script.is_file():
        raise TokpackError(f"There is no script {script}. Check the path.")
    return _builder_in(script.resolve()) if script.suffix == ".py" and script.is_file() else None


def _builder_in(script: Path) -> type[datasets.DatasetBuilder]:
    name = f"{_package_for(script)}.{script.stem}"
    # Bytecode is checked by the second, so it could hide a quick edit.
    wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        module = importlib.import_module(name)
    finally:
        sys.dont_write_bytecode = wrote_bytecode
    defined = [
        value
        for value in vars(module).values()
        if inspect.isclass(value)
        and issubclass(value, datasets.DatasetBuilder)
        and value.__module__ == name
        and not inspect.isabstract(value)
    ]
    leaves = [cls for cls in defined if not any(cls in other.__mro__[1:] for other in defined)]
    if len(leaves) != 1:
        names = listing(cls.__name__ for cls in leaves)
        raise TokpackError(f"{script} must define one builder class. It defines {names}.")
    return leaves[0]


def _package_for(script: Path) -> str:
    """An importable package whose path is the script's folder.

    With it the script can import its neighbours, a worker that is spawned rather than forked can
    import the script, and an edited script is a new module.
    """
    package = f"tokpack_script_{digest([str(script), sha256(script.read_bytes())])[:16]}"
    home = cached_assets_path("tokpack", "scripts")
    stub = home / package / "__init__.py"
    if not stub.exists():
        stub.parent.mkdir(exist_ok=True)
        draft = stub.with_suffix(f".{os.getpid()}")
        draft.write_text(f"__path__ = [{str(script.parent)!a}]\n")
        draft.replace(stub)
    if str(home) not in sys.path:
        sys.path.append(str(home))
    importlib.invalidate_caches()
    return package

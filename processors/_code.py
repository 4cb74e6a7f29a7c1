"""A hash of a user's code, so that editing it never returns rows from the cache."""

import inspect
from collections.abc import Callable
from typing import Any

from datasets.fingerprint import Hasher


def hash_function(function: Callable[..., Any]) -> str:
    # `Hasher` knows a function that can be imported only by its name.
    return Hasher.hash([function, _behaviour(function) if inspect.isfunction(function) else None])


def hash_class(cls: type) -> str:
    """The methods and public attributes of `cls` and its bases, but for tokpack's and Python's."""
    members = []
    for base in cls.__mro__:
        if base.__module__.partition(".")[0] in ("tokpack", "abc", "builtins", "typing"):
            continue
        for name, member in sorted(vars(base).items()):
            # A static method, a class method and a property each wrap a function.
            wrapped = (getattr(member, key, None) for key in ("__func__", "fget", "func"))
            function = next(filter(inspect.isfunction, [member, *wrapped]), None)
            if function and not name.startswith("__"):
                members.append((name, _behaviour(function)))
            elif not name.startswith("_") and not inspect.isdatadescriptor(member):
                members.append((name, member))
    return Hasher.hash(members)


def _behaviour(function: Any) -> list[Any]:
    """Its code, and the constants that it reads. Other objects may change while it runs."""
    outside = inspect.getclosurevars(function)
    defaults = {name: p.default for name, p in inspect.signature(function).parameters.items()}
    values = {**outside.globals, **outside.nonlocals, **defaults}
    constants = {k: v for k, v in sorted(values.items()) if isinstance(v, str | int | float)}
    return [function.__code__, constants]

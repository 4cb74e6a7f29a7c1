"""A hash of a user's code and of every value that it can reach.

A function is its bytecode, defaults and closure, and the globals and modules that it names. A class
is its members and bases, and any other object is what pickle would store. Libraries count by name.
Names of files and modules, line numbers and addresses are left out, so a copy has the same hash.
dill and the hasher of `datasets` take imported code by name, so an edit there would get old rows.
"""

import copyreg
import dis
import functools
import importlib.util
import inspect
import io
import os
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

_PLAIN = {str, bytes, int, float, complex, bool, type(None)}
_LIBRARY_FOLDERS = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
)
_ALWAYS_LIBRARIES = {"tokpack", "datasets", *sys.stdlib_module_names}


class CodeHash(NamedTuple):
    digest: str
    # The types whose content cannot be hashed, such as a database connection.
    unhashable: list[str]

    def uncacheable_reason(self, owner: str) -> str:
        return (
            f"{owner} holds a {self.unhashable[0]}, in which a change would not show. "
            "Make it inside the function that uses it, if it decides no row."
        )


def state_warning(owner: str) -> str:
    return (
        f"{owner} keeps state between calls, and each worker has its own. It gave the same result "
        "when it was called again, but make sure that no row depends on that state"
    )


def hash_code(code: Any, *values: Any) -> CodeHash:
    """Hash a class, function or object. Its own package counts as user code, even if installed."""
    walk = _Walk(code)
    return CodeHash(walk.hash((code, *values)).hex(), sorted(walk.unhashable))


class References(NamedTuple):
    texts: set[Any]  # The strings and paths among the code's values and constants.
    names: set[str]  # The globals and attributes that the code reads.
    empty_sets: list[set[Any]]


def references_of(code: Any) -> References:
    walk = _Walk(code)
    walk.hash(code)
    reached = [value for value, _ in walk.known.values()]
    codes = [value for value in reached if inspect.iscode(value)]
    names = {name for each in codes for name in each.co_names}
    held = [item for value in reached if type(value) in (list, tuple) for item in value]
    held += [item for value in reached if type(value) is dict for item in value.values()]
    variables = names.union(*(each.co_varnames for each in codes))
    constants = {item for each in codes for item in each.co_consts if isinstance(item, str)}
    texts = {item for item in held if isinstance(item, str | os.PathLike)}
    empty_sets = [value for value in reached if type(value) is set and not value]
    return References(texts - (variables - constants), names, empty_sets)


class _Walk:
    def __init__(self, code: Any) -> None:
        self.unhashable: set[str] = set()
        self._own_package = _package(getattr(code, "__module__", None))
        # Each object is held, so that no later one gets its id.
        self.known: dict[int, tuple[Any, bytes]] = {}

    def hash(self, value: Any) -> bytes:
        kind = type(value)
        if kind in _PLAIN:
            return xxhash.xxh3_128_digest(value if kind is bytes else ascii(value).encode())
        if id(value) not in self.known:
            self.known[id(value)] = value, b"itself"
            try:
                contents = self._contents(value)
                found = b"".join([kind.__qualname__.encode(), *map(self.hash, contents)])
            except Exception:  # Pickling runs the object's own code, which may fail in any way.
                self.unhashable.add(kind.__qualname__)
                found = kind.__qualname__.encode()
            self.known[id(value)] = value, xxhash.xxh3_128_digest(found)
        return self.known[id(value)][1]

    def _contents(self, value: Any) -> Any:
        if type(value) in (set, frozenset):
            return sorted(map(self.hash, value))
        if type(value) in (list, tuple):
            return value
        if type(value) in (dict, types.MappingProxyType):
            return [*value, *value.values()]
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if inspect.isfunction(value) and self._is_own(value.__globals__.get("__name__")):
            return self._function_contents(value)
        if isinstance(value, type):
            return self._class_contents(value)
        module = value
        if type(value).__module__.startswith("datasets."):  # Or else it need not be imported.
            from tokpack.datasets_internals import unpatched

            module = unpatched(value)
        if isinstance(module, types.ModuleType):
            return [] if self._is_own(module.__name__) else [module.__name__]
        return self._object_contents(value)

    def _function_contents(self, function: Any) -> list[Any]:
        codes = list(_codes_in(function.__code__))
        names = sorted({name for code in codes for name in code.co_names})
        outside = [*closure_of(function), *self._imports(codes, function.__globals__)]
        named = self._named(function.__globals__, names, outside)
        defaults = [function.__defaults__, function.__kwdefaults__]
        return [function.__code__, *defaults, vars(function), outside, named]

    def _named(self, scope: Any, names: list[str], others: list[Any]) -> list[Any]:
        """The values of `names` in a scope, and in the user's modules that are reachable from it."""
        found, modules = [(name, scope[name]) for name in names if name in scope], set()
        reached = [*others, *(value for _, value in found)]
        for value in reached:
            if inspect.ismodule(value) and value not in modules and self._is_own(value.__name__):
                modules.add(value)
                inner = [(name, vars(value)[name]) for name in names if name in vars(value)]
                found += inner
                reached += [item for _, item in inner]
        return found

    def _imports(self, codes: list[types.CodeType], scope: dict[str, Any]) -> Iterator[Any]:
        """The user's modules that the code imports while it runs."""
        for code in codes:
            steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
            for level, wanted, step in zip(steps, steps[1:], steps[2:], strict=False):
                if step.opname == "IMPORT_NAME" and (level.argval or self._is_own(step.argval)):
                    with suppress(ImportError):
                        yield __import__(step.argval, scope, None, wanted.argval, level.argval)

    def _class_contents(self, cls: type) -> list[Any]:
        if not self._is_own(cls.__module__):
            return [_package(cls.__module__), cls.__qualname__]
        members = {
            name: member
            for name, member in vars(cls).items()
            if inspect.isfunction(member) or not (name.endswith("__") or name == "_abc_impl")
        }
        return [cls.__qualname__, cls.__bases__, members]

    def _object_contents(self, value: Any) -> Any:
        if isinstance(value, property | functools.cached_property):
            return [value.fget if isinstance(value, property) else value.func]
        if inspect.isroutine(value) and hasattr(value, "__wrapped__"):
            return [value.__wrapped__]
        if isinstance(value, types.FunctionType):
            return [_package(value.__module__), value.__qualname__, closure_of(value)]
        is_log = isinstance(value, io.IOBase) and not value.readable()
        if is_log or type(value).__module__ in ("_thread", "_collections"):
            return []  # Nothing is read from a log, a lock or the field of a named tuple.
        if hasattr(value, "untyped_storage"):  # A torch tensor pickles with its address.
            data = value.detach().cpu().flatten().view(sys.modules["torch"].uint8)
            return [str(value.dtype), tuple(value.shape), data.numpy().tobytes()]
        reduce: Any = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return [reduced]
        return [list(item) if isinstance(item, Iterator) else item for item in reduced]

    def _is_own(self, module: str | None) -> bool:
        package = _package(module)
        return package not in _ALWAYS_LIBRARIES and (
            package == self._own_package or not _is_installed(package)
        )


def _package(module: str | None) -> str:
    return str(module).partition(".")[0]


def _is_installed(package: str) -> bool:
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(package):
            paths = [*filter(None, [spec.origin]), *(spec.submodule_search_locations or [])]
            # `pip install --target` leaves its record beside the package, wherever that is.
            records = (Path(path).parent.glob(f"{package}-*.dist-info") for path in paths)
            return any(p.startswith(_LIBRARY_FOLDERS) for p in paths) or any(map(any, records))
    return False


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes_in(constant)


def closure_of(function: Any) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    return values

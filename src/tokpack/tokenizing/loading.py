"""Load a tokenizer as AutoTokenizer does, and remember the result.

Importing transformers and probing the backends takes seconds. So the outcome is kept beside the Hub
cache, under a key of the tokenizer's files, the changes made to it and the libraries' versions.
"""

import copy
import functools
import io
import os
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson
from huggingface_hub import cached_assets_path, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from tokpack.core.errors import TokpackError, named
from tokpack.core.hashing import digest, sha256
from tokpack.identity.fingerprint import version_of
from tokpack.storage.failures import failing
from tokpack.storage.folder import Folder
from tokpack.storage.retries import explaining, with_retries
from tokpack.tokenizing.backends import Choice, choose, installed
from tokpack.tokenizing.tokenizer import Tokenizer

DEFAULT_TOKENIZER = "openai-community/gpt2"
_LIBRARIES = ("tokpack", "transformers")
# Raise it when `_convert` or the probe changes, so that stale files are passed over.
_CACHE_LAYOUT = 3
# What a cached file raises if it is missing, or a crash left it empty or cut off. It is made again.
_UNREADABLE = (FileNotFoundError, ValueError, TypeError, KeyError, zipfile.BadZipFile)
_TOKENIZER_SUFFIXES = {".json", ".txt", ".model", ".jinja", ".tiktoken"}


def load_tokenizer(source: Any, token: str | bool | None = None, **changes: Any) -> Tokenizer:
    """Load a Hub name, a folder, a tokenizer.json or a transformers tokenizer.

    `changes` are those of `_change`.
    """
    if isinstance(source, Tokenizer):
        return source
    name, origin, content = _identify(source, token)
    changes = {key: value for key, value in changes.items() if value not in (None, ())}
    cached = _cache_file(content, changes).with_suffix(".zip")
    with suppress(*_UNREADABLE):
        return _restore(cached, name)
    pretrained = _open(name, origin)
    _change(pretrained, name, **changes)
    _write(cached, _archived(_convert(pretrained, name)))
    return _restore(cached, name)


def _cache_file(*content: Any) -> Path:
    key = digest([_CACHE_LAYOUT, [*map(version_of, _LIBRARIES)], installed(), *content])
    return cached_assets_path("tokpack", "tokenizers") / f"{key[:32]}.json"


def _identify(source: Any, token: str | bool | None) -> tuple[str, Any, Any]:
    """A name fit to publish, what to load, and a value that changes when the content does."""
    if not isinstance(source, str | os.PathLike):
        transformers = sys.modules.get("transformers")
        if not (transformers and isinstance(source, transformers.PreTrainedTokenizerBase)):
            raise TokpackError(
                f"{named('tokenizer')} must be a Hub name, a folder, a tokenizer.json or a "
                f"transformers tokenizer, not {type(source).__name__}."
            )
        name = source.name_or_path or type(source).__name__
        is_local = Path(name).is_absolute() or Path(name).exists()
        definition = _backend_of(source, source.name_or_path).to_str()
        roles = {role: str(token) for role, token in source.special_tokens_map.items()}
        content = [type(source).__name__, sha256(definition.encode()), roles, source.chat_template]
        return Path(name).name if is_local else name, source, content
    path = Path(source).expanduser().absolute()
    if path.name == "tokenizer.json" and path.with_name("tokenizer_config.json").is_file():
        path = path.parent  # Its neighbours say which token is EOS.
    if path.is_file():
        return path.name, path, sha256(path.read_bytes())
    if path.is_dir():
        files = [*path.glob("*"), *path.glob("additional_chat_templates/*")]
        hashes = {
            file.name: sha256(file.read_bytes())
            for file in files
            if file.suffix in _TOKENIZER_SUFFIXES and file.is_file()
        }
        return path.resolve().name, path, hashes
    name = os.fspath(source)
    commit = _hub_commit(name, token)
    return name, {"revision": commit, "token": token}, [name, commit]


def _hub_commit(name: str, token: str | bool | None) -> str:
    """A tokenizer's commit, found by a download, which unlike the API also works offline."""

    def download() -> Any:
        try:
            return hf_hub_download(name, "tokenizer_config.json", token=token)
        except LocalEntryNotFoundError:
            raise
        except EntryNotFoundError:
            return hf_hub_download(name, "tokenizer.json", token=token)

    what = f"The tokenizer {name!r} is no local path, and the Hub did not give it"
    with explaining(what, "Check the name."):
        return Path(with_retries(download, is_first=True)).parent.name


def _open(name: str, origin: Any) -> Any:
    """Load from a path or with Hub arguments for `name`, or copy a tokenizer object."""
    if not isinstance(origin, Path | dict):
        return copy.deepcopy(origin)
    import transformers

    source, arguments = (name, origin) if isinstance(origin, dict) else (origin, {})
    remedy = "Give a Hub name, a folder from save_pretrained, or a tokenizer.json."
    # transformers raises whatever its many loaders do.
    with failing(f"Cannot load the tokenizer {name}", remedy, Exception):
        if isinstance(source, Path) and source.is_file():
            return transformers.PreTrainedTokenizerFast(tokenizer_file=str(source))
        load = functools.partial(_from_pretrained, source, arguments)
        return with_retries(load, is_first=True) if arguments else load()


def _from_pretrained(source: Any, arguments: dict[str, Any]) -> Any:
    """Load with either version of transformers, even what 5 saved, as in an output folder."""
    import transformers

    loader = transformers.AutoTokenizer
    if transformers.__version__.startswith("4."):
        from transformers.models.auto.tokenization_auto import get_tokenizer_config

        config = get_tokenizer_config(source, **arguments)
        if config.get("tokenizer_class") == "TokenizersBackend":
            loader = transformers.PreTrainedTokenizerFast
        if isinstance(extra := config.get("extra_special_tokens"), list):
            arguments = arguments | {"additional_special_tokens": extra, "extra_special_tokens": {}}
    else:
        # With mistral-common installed, it would pass over tokenizer.json for a tekken.json.
        arguments = arguments | {"mistral_format": False}
    return loader.from_pretrained(source, trust_remote_code=False, **arguments)


def _backend_of(pretrained: Any, name: str) -> Any:
    if not hasattr(pretrained, "backend_tokenizer"):
        raise TokpackError(
            f"The tokenizer {name} is written in Python, and tokpack runs only those that have a "
            "tokenizer.json. If its files include one, give that file's path. If not, tokenize the "
            "text yourself and give the column of ids."
        )
    return pretrained.backend_tokenizer


def _change(pretrained: Any, name: str, add_tokens: tuple[str, ...] = (), **settings: str) -> None:
    """Add tokens, and set `bos_token`, `eos_token`, `pad_token` or `chat_template`."""
    backend = _backend_of(pretrained, name)
    backend.no_truncation()
    backend.no_padding()
    pretrained.add_tokens(list(add_tokens), special_tokens=True)
    for key, text in settings.items():
        if key.endswith("_token") and backend.token_to_id(text) is None:
            raise TokpackError(
                f"{named(key)} {text!r} is not a token of {name}. Check it, or add it with "
                f"{named('add_tokens')}."
            )
        setattr(pretrained, key, text)


def _convert(pretrained: Any, name: str) -> Tokenizer:
    backend = pretrained.backend_tokenizer
    # This differs from the repository's tokenizer.json where the class overrides it, as for SmolLM2.
    settings = orjson.loads(backend.to_str()) | {"post_processor": None}
    if settings["model"].get("dropout"):
        raise TokpackError(
            f"The tokenizer {name} has BPE dropout, so its ids are random. Unset it."
        )
    definition = orjson.dumps(settings).decode()
    role_ids, adds_bos = _roles(pretrained)
    added = {token["content"]: token["id"] for token in settings["added_tokens"]}
    special_ids = {token["id"] for token in settings["added_tokens"] if token["special"]}
    named = pretrained.special_tokens_map.items()
    templates = pretrained.chat_template or {}
    return Tokenizer(
        name=name,
        definition=definition,
        fingerprint=digest([definition, role_ids, adds_bos]),
        size=max(backend.get_vocab().values()) + 1,
        special_tokens={role: token for role, token in named if isinstance(token, str)},
        role_ids=role_ids,
        added_ids=added,
        special_ids=sorted(special_ids | set(role_ids.values())),
        adds_bos=adds_bos,
        chat_templates={"default": templates} if isinstance(templates, str) else templates,
        files=_saved_files(pretrained),
        **_probed(definition, list(added))._asdict(),
    )


def _probed(definition: str, added_tokens: list[str]) -> Choice:
    """The choice of backend, cached by definition, whatever the template and roles."""
    cached = _cache_file(sha256(definition.encode()))
    with suppress(*_UNREADABLE):
        return Choice(*orjson.loads(cached.read_bytes()))
    _write(cached, orjson.dumps(list(choice := choose(definition, added_tokens))))
    return choice


def _saved_files(pretrained: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pretrained.save_pretrained(folder)
        config = folder / "tokenizer_config.json"
        # The files get published, so they must not tell where the tokenizer was loaded from.
        local = ("_file", "_path", "is_local", "local_files_only", "mistral_format")
        saved = orjson.loads(config.read_bytes())
        settings = {key: value for key, value in saved.items() if not key.endswith(local)}
        config.write_bytes(orjson.dumps(settings, option=orjson.OPT_INDENT_2))
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _roles(pretrained: Any) -> tuple[dict[str, int], bool]:
    """The ids of BOS, EOS, padding and the unknown token, and whether it adds a BOS itself."""
    sample = pretrained.backend_tokenizer.encode("a")
    is_added = sample.special_tokens_mask or [False]
    first, last = (sample.ids[end] if is_added[end] else None for end in (0, -1))
    candidates = {
        "bos": [pretrained.bos_token_id, pretrained.cls_token_id, first],
        "eos": [pretrained.eos_token_id, pretrained.sep_token_id, last],
        "pad": [pretrained.pad_token_id],
        "unk": [pretrained.unk_token_id],
    }
    known = {role: [i for i in ids if i is not None] for role, ids in candidates.items()}
    return {role: ids[0] for role, ids in known.items() if ids}, first is not None


def _write(cached: Path, data: bytes) -> None:
    try:
        Folder.at(cached.parent).write(cached.name, data)
    except PermissionError:  # On Windows, another process has stored it too and has it open.
        if not cached.exists():
            raise


def _archived(tokenizer: Tokenizer) -> bytes:
    """The large fields are files of their own, since reading them from JSON takes ten times as long."""
    fields = dict(vars(tokenizer))
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("definition", fields.pop("definition"))
        for number, content in enumerate(tokenizer.files.values()):
            archive.writestr(str(number), content)
        archive.writestr("fields", orjson.dumps(fields | {"files": list(tokenizer.files)}))
    return data.getvalue()


@functools.lru_cache(maxsize=8)
def _restore(cached: Path, name: str) -> Tokenizer:
    with zipfile.ZipFile(cached) as archive:
        fields, definition = orjson.loads(archive.read("fields")), archive.read("definition")
        files = {file: archive.read(str(number)) for number, file in enumerate(fields["files"])}
    return Tokenizer(**fields | {"name": name, "definition": definition.decode(), "files": files})

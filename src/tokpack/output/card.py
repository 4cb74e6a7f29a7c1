"""The dataset card: YAML for `datasets` and the Hub, and a block of text from a template.

The card is the user's to edit. The generated block sits between two comments, the first of which
holds its hash. A later build replaces the block only while it is unedited, and keeps all around it.
"""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import jinja2
import yaml
from huggingface_hub import DatasetCardData

from tokpack.core.errors import TokpackError, counted, first_line, printable, warn
from tokpack.core.hashing import digest
from tokpack.core.ledger import figure_table, part_table, stop_notes
from tokpack.formats import FORMATS
from tokpack.packing.documents import ORIGINS
from tokpack.storage.folder import Folder

CARD = "README.md"
_BLOCK = re.compile(
    r"^<!-- tokpack (\w+) -->\n(.*?)^<!-- /tokpack -->\n?", re.DOTALL | re.MULTILINE
)
# The Hub refuses a card whose YAML has a licence that it does not know. Others stay in the text alone.
_LICENSE_ID = re.compile(
    r"mit|apache-2\.0|bsd(-[23]-clause)?|[al]?gpl(-3\.0)?|gpl-2\.0|gfdl|mpl-2\.0|odc-by|odbl|pddl|unlicense"
    r"|cc|cc0-1\.0|cc-by(-sa|-nc|-nc-sa|-nc-nd)?-[34]\.0|cc-by-nd-4\.0|openrail|other|unknown"
)
_BYTES_PER_VALUE = {"bool": 1, "int8": 1, "int64": 8, "float64": 8}
# The keys that a user may add to a config. The others describe its files, and are replaced.
_USER_KEYS = ("default", "description", "citation", "homepage", "license")


def make_card(
    provenance: Mapping[str, Any], license: str | None, description: str | None, existing: str = ""
) -> str:
    (metadata, text), about = split_card(existing), provenance.get("about", {})
    defaults: dict[str, Any] = {
        "task_categories": ["text-generation"],
        "tags": ["tokpack", "pretokenized"],
    }
    if _LICENSE_ID.fullmatch(own := about.get("license", "").strip().lower()):
        defaults["license"] = own
    metadata = defaults | metadata
    metadata |= {"license": license} if license else {}
    format = FORMATS[provenance["format"]]
    if format.holds_rows:
        metadata = with_config(metadata, provenance)
    else:  # `datasets` cannot read a flat format, so the card lists no config.
        metadata = {k: v for k, v in metadata.items() if k not in ("configs", "dataset_info")}
    template = _TEMPLATES.get_template(f"{provenance['builder']}.md.jinja")
    block = template.render(
        provenance, format=format, about=about, description=description or about.get("description")
    )
    return join_card(metadata, _with_block(text, block))


def read_card(folder: Folder, name: str = CARD) -> str:
    try:
        return folder.read(name).decode("utf-8-sig")
    except FileNotFoundError:
        return ""
    except UnicodeDecodeError:
        raise TokpackError(f"{folder.label}/{name} is not UTF-8. Save it as UTF-8.") from None


def split_card(card: str) -> tuple[dict[str, Any], str]:
    if not card:
        return {}, ""
    # This imports the Hub's whole client, which a build into a new folder does not need.
    from huggingface_hub.repocard import REGEX_YAML_BLOCK

    card = card.replace("\r\n", "\n")
    match = REGEX_YAML_BLOCK.search(card)
    try:
        metadata = dict((yaml.safe_load(match[2]) or {}) if match else {})
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise TokpackError(f"The YAML of {CARD} is broken ({first_line(error)}). Fix it.") from None
    return metadata, card[match.end() :] if match else card


def join_card(metadata: Mapping[str, Any], text: str) -> str:
    return f"---\n{DatasetCardData(**metadata).to_yaml(line_break=chr(10))}\n---\n{text}"


def generated_block(text: str) -> str:
    """The generated block with its two comments, or "" if it is missing or edited."""
    block = _BLOCK.search(text)
    return block[0] if block and block[1] == digest(block[2])[:12] else ""


def _with_block(text: str, block: str) -> str:
    fenced = f"<!-- tokpack {digest(block)[:12]} -->\n{block}<!-- /tokpack -->\n"
    if old := generated_block(text):
        return text.replace(old, fenced, 1)
    if text.strip():
        warn(f"{CARD} was edited, so its text is kept. Check its figures, or delete it and rerun.")
        return text
    return fenced


def by_config(metadata: Mapping[str, Any], key: str) -> dict[str, dict[str, Any]]:
    """The items of `configs` or `dataset_info`. A single item may lack its list and its name."""
    configs = metadata.get(key) or []
    configs = configs if isinstance(configs, list) else [configs]
    if not all(isinstance(item, dict) for item in configs):
        raise TokpackError(f"In the YAML of {CARD}, {key} is not a list of configs. Fix it.")
    return {str(item.get("config_name", "default")): item for item in configs}


def with_config(
    metadata: Mapping[str, Any],
    provenance: Mapping[str, Any],
    config: str = "default",
    prefix: str = "",
) -> dict[str, Any]:
    """The YAML with one config's files and sizes up to date, and the other configs as they were."""
    metadata = dict(metadata)
    for key, layout in _layout(provenance, prefix).items():
        configs = by_config(metadata, key)
        kept = {
            name: value for name, value in configs.get(config, {}).items() if name in _USER_KEYS
        }
        configs[config] = layout | kept
        named = [{"config_name": name} | item for name, item in configs.items()]
        is_single = key == "dataset_info" and list(configs) == ["default"]
        metadata[key] = configs[config] if is_single else named
    return metadata


def _layout(provenance: Mapping[str, Any], prefix: str) -> dict[str, dict[str, Any]]:
    """What `datasets` reads: the files, columns and size of each split that has rows."""
    splits = {name: split for name, split in provenance["splits"].items() if split["shards"]}
    # An estimate, which `datasets` uses only to check for free disk space.
    token_bytes = sum(
        _BYTES_PER_VALUE.get(str(feature["sequence"]), 4)
        for feature in provenance["features"]
        if "sequence" in feature
        and feature["name"] not in ("seq_lengths", "block_section", *ORIGINS.names)
    )
    sizes = [
        {
            "name": name,
            "num_bytes": split["ledger"]["row_tokens"] * token_bytes,
            "num_examples": split["ledger"]["rows"],
        }
        for name, split in splits.items()
    ]
    files = [{"split": name, "path": f"{prefix}data/{name}-*"} for name in splits]
    return {
        "configs": {"data_files": files},
        "dataset_info": {
            "features": _with_class_names(provenance),
            "splits": sizes,
            "download_size": sum(s["bytes"] for split in splits.values() for s in split["shards"]),
            "dataset_size": sum(size["num_bytes"] for size in sizes),
        },
    }


def _with_class_names(provenance: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The features with the names of each exported `ClassLabel`, which Parquet does not hold."""
    kinds = {
        column: {"dtype": {"class_label": {"names": {str(i): n for i, n in enumerate(names)}}}}
        for column, names in provenance.get("class_names", {}).items()
    }
    return [feature | kinds.get(feature["name"], {}) for feature in provenance["features"]]


def _as_text(value: object) -> str:
    """Markdown that shows `value` as it is, on one line."""
    text = printable(" ".join(str(value).split()))
    return re.sub(r"[\\`*_\[\]<>|&#~$!{}]|(?<=\w):(?=//)|^[-+=]", r"\\\g<0>", text)


def _as_code(value: object) -> str:
    """Inline code that is safe in a table. Anything but a string is shown as JSON."""
    if not (isinstance(value, str) and value.strip()):
        value = json.dumps(value, ensure_ascii=False)
    text = printable(value).replace("\n", r"\n").replace("|", r"\|")
    fence = _fence(text, 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _as_block(text: str) -> str:
    """An indented code block, whose lines therefore cannot close the generated block."""
    return "\n".join(
        f"    {printable(line)}".rstrip() for line in text.strip("\n").expandtabs(4).splitlines()
    )


def _as_command(words: Sequence[str]) -> str:
    """A fenced shell command in which every word is passed as it is."""

    def quoted(word: str) -> str:
        if word.isprintable():
            return shlex.quote(word)
        escapes = "".join(f"\\x{byte:02x}" for byte in word.encode(errors="surrogateescape"))
        return f"$'{escapes}'"

    command = " ".join(map(quoted, words))
    return f"{_fence(command, 3)}sh\n{command}\n{_fence(command, 3)}"


def _fence(text: str, minimum: int) -> str:
    return "`" * max([minimum, *(len(run) + 1 for run in re.findall("`+", text))])


def _type_in_words(feature: Any) -> str:
    if isinstance(feature, str):
        return feature
    if "sequence" in feature:
        return f"list of {_type_in_words(feature['sequence'])}"
    return feature.get("dtype", "list of struct" if "list" in feature else "struct")


class _CompiledTemplates(jinja2.FileSystemBytecodeCache):
    """Compiling a card's template would be a twelfth of a small build."""

    def load_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        with suppress(Exception):  # A damaged file fails in any way that unpickling can.
            super().load_bytecode(bucket)

    def dump_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        with suppress(OSError):
            super().dump_bytecode(bucket)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tokpack.dataset_cards", "."),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
with suppress(OSError, RuntimeError):  # Jinja takes only a temporary folder of this user's own.
    _TEMPLATES.bytecode_cache = _CompiledTemplates()
_TEMPLATES.filters |= {
    "figure_table": figure_table,
    "part_table": part_table,
    "stop_notes": stop_notes,
    "text": _as_text,
    "code": _as_code,
    "block": _as_block,
    "command": _as_command,
    "type": _type_in_words,
    "number": "{:,}".format,
    "counted": counted,
}

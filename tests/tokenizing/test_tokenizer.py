import functools
import json
import random
import sys
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace

import pytest
import tokenizers
import transformers

import tokpack
from tokpack.tokenizing import backends, loading
from tokpack.tokenizing.backends import fastokens
from tokpack.tokenizing.loading import load_tokenizer

from support import (
    GPT2,
    SMOL,
    auto_tokenizer,
    folder_files,
    numbers_tokenizer,
    run_python,
    write_jsonl,
    write_parquet,
)

SCRIPTS = [
    "Съешь же ещё этих мягких французских булок, да выпей чаю.",
    "Ξεσκεπάζω την ψυχοφθόρα βδελυγμία. Zwölf Boxkämpfer jagen Viktor über den Deich.",
    "いろはにほへと ちりぬるを。天地玄黃，宇宙洪荒。다람쥐 헌 쳇바퀴에 타고파",
    "دخل الطالب إلى المكتبة ٣ مرات. דג סקרן שט בים. आज मौसम अच्छा है। วันนี้อากาศดี",
    "e\u0301 ﬁ 👩🏽‍🚀 <|endoftext|> [SEP] </s> <|im_end|> <mask> 1234567",
    "".join(f"{chr(code)}x " for code in [*range(32), *range(127, 161)]),
    "",
]


def mixed_texts():
    rng, alphabet = random.Random(0), "".join(SCRIPTS) + " \n" * 40
    shuffled = ["".join(rng.choices(alphabet, k=rng.randrange(40))) for _ in range(300)]
    return [*list(topics.values())[:25], *SCRIPTS, *shuffled]


@pytest.mark.parametrize("special_text", [True, False])
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        (GPT2, "fastokens"),
        (SMOL, "fastokens"),
        ("FacebookAI/roberta-base", "fastokens"),
        ("google-bert/bert-base-uncased", "tokenizers"),
        ("google-t5/t5-small", "tokenizers"),
    ],
)
def test_ids_equal_auto_tokenizers(name, backend, special_text):
    texts, tokenizer = mixed_texts(), load_tokenizer(name)
    expected = auto_tokenizer(name)(
        texts, add_special_tokens=False, split_special_tokens=special_text
    )
    assert [ids.tolist() for ids in tokenizer.encode(texts, special_text=special_text)] == expected[
        "input_ids"
    ]
    assert tokenizer.backend == backend


def test_a_normalizer_and_a_split_pattern_in_the_manner_of_qwen_take_the_fast_path():
    backend = tokenizers.Tokenizer.from_str(auto_tokenizer(GPT2).backend_tokenizer.to_str())
    pattern = tokenizers.Regex(
        r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+"
    )
    steps = tokenizers.pre_tokenizers
    backend.normalizer = tokenizers.normalizers.NFC()
    backend.pre_tokenizer = steps.Sequence(
        [steps.Split(pattern, "isolated"), steps.ByteLevel(False, use_regex=False)]
    )
    reference, texts = transformers.PreTrainedTokenizerFast(tokenizer_object=backend), mixed_texts()
    tokenizer = load_tokenizer(reference)
    assert [ids.tolist() for ids in tokenizer.encode(texts, special_text=False)] == reference(
        texts
    )["input_ids"]
    assert tokenizer.backend == "fastokens"


def test_a_backend_that_differs_on_the_probe_is_not_used(monkeypatch):
    definition, fast = load_tokenizer(GPT2).definition, fastokens.encode
    monkeypatch.setattr(
        fastokens, "encode", lambda d, texts, s: fast(d, [texts[0].replace("<a>b>", "")], s)
    )
    assert backends.choose_backend(definition, ["<a>", "<b>"]) == "fastokens"
    assert backends.choose_backend(definition, ["<a>", ">b>"]) == "tokenizers"


def test_only_a_change_of_its_tokens_has_a_tokenizer_probed_again(monkeypatch):
    probed, choose = [], backends.choose
    monkeypatch.setattr(
        "tokpack.tokenizing.loading.choose",
        lambda d, added: probed.append(added[-1]) or choose(d, added),
    )
    load = functools.partial(load_tokenizer, numbers_tokenizer(size=123))
    load(), load(chat_template="{{ messages }}"), load(pad_token="7"), load(add_tokens=("<a>",))
    assert probed == ["</s>", "<a>"]


def test_a_new_backend_is_one_module_and_one_name(monkeypatch):
    definition = load_tokenizer(numbers_tokenizer()).definition
    assert backends.choose_backend(definition, []) == "tokenizers"
    module = SimpleNamespace(encode=backends.backend_named("tokenizers").encode)
    monkeypatch.setitem(sys.modules, "tokpack.tokenizing.backends.new", module)
    monkeypatch.setattr(backends, "FAST", (*backends.FAST, "new"))
    assert backends.choose_backend(definition, []) == "new"


def test_on_the_reference_a_tokenizer_gives_the_same_ids_without_its_fast_backend(monkeypatch):
    fast = load_tokenizer(GPT2)
    expected, slow = fast.encode(SCRIPTS, special_text=True), fast.on_reference()
    monkeypatch.delattr(fastokens, "encode")
    assert slow.encode(SCRIPTS, special_text=True).to_arrow() == expected.to_arrow()
    assert (fast.is_fast, slow.is_fast) == (True, False)
    assert slow.describe() == fast.describe() | {"backend": "tokenizers"}


def test_only_the_text_that_a_fast_backend_refuses_goes_to_the_reference(monkeypatch):
    tokenizer, reference, sent = load_tokenizer(SMOL), backends.backend_named("tokenizers"), []
    encode = reference.encode
    monkeypatch.setattr(reference, "encode", lambda d, t, s: sent.extend(t) or encode(d, t, s))
    assert tokenizer.encode(["a", "b\x04", "c"], special_text=True).lengths.tolist() == [1, 1, 1]
    assert sent == ["b\x04"]


def test_a_tokenizer_object_is_not_modified_and_its_truncation_is_ignored():
    given = numbers_tokenizer()
    given.backend_tokenizer.enable_truncation(2)
    given.backend_tokenizer.enable_padding(length=9)
    before = given.backend_tokenizer.to_str()
    tokenizer = load_tokenizer(given, add_tokens=("[MASK]",), pad_token="[MASK]")
    assert tokenizer.encode(["1 2 3 [MASK]"], special_text=False).values.tolist() == [1, 2, 3, 100]
    assert given.backend_tokenizer.to_str() == before and given.pad_token is None


def test_a_name_a_folder_and_an_object_have_one_fingerprint():
    auto_tokenizer(GPT2).save_pretrained("saved")
    sources = [GPT2, "saved", "saved/tokenizer.json", auto_tokenizer(GPT2)]
    assert len({load_tokenizer(source).fingerprint for source in sources}) == 1


def test_a_bare_tokenizer_json_needs_its_eos_named():
    Path("bare.json").write_text(numbers_tokenizer().backend_tokenizer.to_str())
    options = {"data_files": write_jsonl("a.jsonl", ["1"]), "tokenizer": "bare.json", "seq_len": 3}
    with pytest.raises(tokpack.TokpackError, match="no EOS token. Name one with eos_token"):
        tokpack.load_dataset("packed_text", **options)
    assert tokpack.load_dataset("packed_text", eos_token="</s>", **options)["train"][0][
        "input_ids"
    ] == [1, 99, 99]


def test_the_folder_holds_the_tokenizer_that_made_it(tmp_path):
    auto_tokenizer(SMOL).save_pretrained("mine")
    provenance = tokpack.build(
        "packed_text",
        write_jsonl("a.jsonl", ["a"]),
        tokenizer=tmp_path / "mine",
        add_tokens="<m>",
        out="out",
    )
    assert load_tokenizer("out/tokenizer").fingerprint == provenance["tokenizer"]["sha256"]
    assert transformers.AutoTokenizer.from_pretrained("out/tokenizer")("<m>")["input_ids"] == [
        49152
    ]
    assert not any(str(tmp_path).encode() in data for data in folder_files("out").values())


def test_a_known_tokenizer_needs_neither_transformers_nor_the_network():
    load_tokenizer(GPT2)
    code = "import sys, tokpack; tokpack.build('packed_text', 'a.jsonl', out='out'); print('transformers' in sys.modules)"
    write_jsonl("a.jsonl", ["a"])
    assert run_python("-c", code, env={"HF_HUB_OFFLINE": "1"}).stdout == "False\n"


@pytest.mark.parametrize("name", [GPT2, "google-bert/bert-base-uncased"])
@pytest.mark.parametrize(
    ("file", "problem"),
    [("a.jsonl", "line 3 is not valid Unicode.*half"), ("a.parquet", "row 3 .* not UTF-8")],
)
def test_text_that_is_not_unicode_is_a_bad_record(name, file, problem):
    write_jsonl("a.jsonl", ["a", "b", "half \ud83d"])
    write_parquet("a.parquet", [b"a", b"b", b"caf\xe9"])
    with pytest.raises(tokpack.TokpackError, match=problem):
        tokpack.load_dataset("packed_text", data_files=file, tokenizer=name)
    rows = tokpack.load_dataset(
        "packed_text", data_files=file, tokenizer=name, on_bad_record="skip"
    )
    assert tokpack.ledger(rows)["train"]["skipped_by_reason"] == {"bad_record": 1}


@pytest.mark.parametrize("declared", [{"tokenizer_class": "PreTrainedTokenizerFast"}, {}])
def test_a_tokenizer_json_is_loaded_where_transformers_would_prefer_tekken(monkeypatch, declared):
    """mistral-common would hold NumPy back for all tests, so transformers is only told of it."""
    from transformers.integrations.mistral import tokenizer as tekken
    from transformers.models.auto import tokenization_auto as auto

    monkeypatch.setattr(tekken, "is_mistral_common_available", lambda: True)
    monkeypatch.setitem(auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    numbers_tokenizer().save_pretrained("model")
    Path("model/tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"} | declared))
    Path("model/config.json").write_text('{"model_type": "mistral"}')
    Path("model/tekken.json").write_text("{}")
    tokenizer = load_tokenizer("model")
    assert (tokenizer.size, tokenizer.role_ids["eos"]) == (100, 99)
    assert b"mistral_format" not in tokenizer.files["tokenizer_config.json"]


@pytest.mark.parametrize("content", [b"", b'{"name": "cut', b"null"])
def test_a_damaged_file_of_the_cache_is_made_again(tiny, monkeypatch, content):
    monkeypatch.setattr(loading, "cached_assets_path", lambda *_: Path("cache").absolute())
    whole = load_tokenizer(tiny).describe()
    files = folder_files("cache")
    for name in files:
        Path("cache", name).write_bytes(content)
    loading._restore.cache_clear()
    assert load_tokenizer(tiny).describe() == whole and folder_files("cache") == files != {}

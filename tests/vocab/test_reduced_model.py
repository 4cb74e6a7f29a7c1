import copy
import json
import re
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import tokenizers
import transformers
from click.testing import CliRunner

import tokpack
from tokpack import TokpackError, VocabMap, reduce_model
from tokpack.cli import app

from model_support import KINDS, logits, tiny_model, torch
from support import SMOL, auto_tokenizer, folder_files, run_python, write_jsonl

TEXTS = [paragraph for text in topics.values() for paragraph in text.split("\n\n")]
TEMPLATE = "{% for m in messages %}{{ m.role }} exception: {{ m.content }}<end>{% endfor %}"
COVERED = "the expression is assigned"
END, STOP = 600, 601
# Past the tokenizer's 602 tokens, the rows are padding.
ROWS, SIZE = 640, 384
STOCK_CHAT = """
import sys
sys.modules["tokpack"] = None
import json, torch, transformers
torch.set_num_threads(1)
text, messages = json.loads(sys.argv[1])
tokenizer = transformers.AutoTokenizer.from_pretrained("small")
model = transformers.AutoModelForCausalLM.from_pretrained("small").requires_grad_(False)
dtype = str(model.dtype)
torch.save(model.float()(**tokenizer(text, return_tensors="pt")).logits[0], "logits.pt")
prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
answer = model.generate(**prompt, max_new_tokens=16)[0, prompt["input_ids"].shape[1]:]
print(json.dumps([dtype, len(tokenizer), tokenizer.decode(answer)]))
"""


def train_tokenizer(texts):
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(texts, END, show_progress=False)
    backend.add_special_tokens(["<end>", "<stop>"])
    inner = tokenizers.Tokenizer.from_str(backend.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>")


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer(TEXTS[:300])


@pytest.fixture(scope="module")
def vocab(tokenizer, tmp_path_factory):
    file = write_jsonl(tmp_path_factory.mktemp("texts") / "in.jsonl", TEXTS[:20] + [COVERED] * 50)
    return tokpack.select_vocab(file, size=SIZE, tokenizer=tokenizer, lossless=True)


def saved(model, tokenizer, folder="full"):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    return model


def test_smollm2_loads_and_chats_in_a_process_without_tokpack(caplog):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answer = "The capital of France is Paris.<|im_end|>"
    tokenizer = auto_tokenizer(SMOL)
    exchange = tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
    file = write_jsonl("in.jsonl", [*TEXTS, *[exchange + answer] * 9])
    vocab = tokpack.select_vocab(file, size=4096, model=SMOL, lossless=True, special_tokens="parse")
    kept = set(vocab.ids.tolist())
    text = next(t for t in TEXTS if 200 < len(t) < 300 and kept >= set(tokenizer.encode(t)))
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL)

    sizes = reduce_model(model, vocab, "small")
    assert sizes["parameters"] == {"before": 134_515_008, "after": 134_515_008 - 45_056 * 576}
    assert "chat template" not in caplog.text
    printed = run_python("-c", STOCK_CHAT, json.dumps([text, question])).stdout
    assert json.loads(printed) == ["torch.bfloat16", 4096, answer]
    expected = logits(model.float(), tokenizer.encode(text))[:, vocab.ids]
    torch.testing.assert_close(torch.load("logits.pt"), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", [*KINDS, "gpt2", "mixtral"])
@pytest.mark.parametrize("rows", [STOP + 1, ROWS], ids=["exact", "padded"])
def test_the_saved_model_gives_the_kept_logits_and_stops_at_every_eos(tokenizer, vocab, kind, rows):
    extra = {"gpt2": {}, "mixtral": {"num_local_experts": 2}}.get(kind, {})
    full = tiny_model(kind, rows, eos_token_id=[END, STOP], pad_token_id=STOP, **extra)
    sizes = reduce_model(saved(full, tokenizer), vocab, "small")
    small, reduced = load("small"), transformers.AutoTokenizer.from_pretrained("small")
    ids = reduced.encode(f"{COVERED}<end>")
    original = vocab.restore(ids).tolist()
    assert ids != original == tokenizer.encode(f"{COVERED}<end>")
    torch.testing.assert_close(logits(small, ids), logits(full, original)[:, vocab.ids])
    assert small(torch.tensor([ids]), labels=torch.tensor([ids])).loss.isfinite()

    for config in (small.config, small.generation_config):
        assert reduced.convert_ids_to_tokens(config.eos_token_id) == ["<end>", "<stop>"]
        assert config.pad_token_id == SIZE - 1
    for stop in small.config.eos_token_id:
        forced = {"sequence_bias": [[[stop], 99.0]], "max_new_tokens": 3}
        assert small.generate(torch.tensor([ids[:2]]), **forced)[0, 2:].tolist() == [stop]
    is_tied = small.get_output_embeddings().weight is small.get_input_embeddings().weight
    assert (is_tied, small.dtype) == (full.config.tie_word_embeddings, full.dtype)
    counts = {"before": full.num_parameters(), "after": small.num_parameters()}
    assert sizes == {
        "vocab_size": {"before": rows, "after": SIZE},
        "parameters": counts,
        "bytes": {when: count * full.dtype.itemsize for when, count in counts.items()},
    }
    assert VocabMap.load("small").ids.tolist() == vocab.ids.tolist()


def test_a_loaded_model_is_left_as_it_is_even_with_a_reduced_head(vocab):
    model = tiny_model("bias", STOP + 1, eos_token_id=END, resid_pdrop=0.5)
    before = logits(model, [1, 2, 3])
    reduce_model(tokpack.reduce_head(model.train(), VocabMap([1, END])), vocab, "small")
    assert all(module.training for module in model.modules())
    assert (model.config.vocab_size, model.generation_config.eos_token_id) == (STOP + 1, END)
    assert torch.equal(logits(tokpack.reduce_head(model, None).eval(), [1, 2, 3]), before)
    torch.testing.assert_close(logits(load("small"), [1, 2, 3]), before[:, vocab.ids])


def test_every_id_in_the_generation_config_is_renumbered_or_left_out(vocab, caplog):
    kept, gone = int(vocab.ids[-3]), min({*range(END)} - {*vocab.ids.tolist()})
    model = tiny_model("tied", ROWS, bos_token_id=kept, pad_token_id=ROWS - 1)
    vars(model.generation_config).update(
        temperature=0.5,
        forced_eos_token_id=END,
        suppress_tokens=[gone, kept],
        bad_words_ids=[[kept, 5], [gone, 5]],
        sequence_bias=[[[kept], -2.0], [[gone], 1.0]],
    )
    reduce_model(model, vocab, "small")
    small, new = load("small"), SIZE - 3
    assert (small.config.bos_token_id, small.config.pad_token_id) == (new, None)
    assert (
        small.generation_config.to_dict().items()
        >= {
            "temperature": 0.5,
            "bos_token_id": new,
            "pad_token_id": None,
            "forced_eos_token_id": SIZE - 2,
            "suppress_tokens": [new],
            "bad_words_ids": [[new, 5]],
            "sequence_bias": [[[new], -2.0]],
        }.items()
    )
    assert "pad_token_id 639" in caplog.text and "bad_words_ids" in caplog.text


def test_the_models_own_template_is_kept_and_a_warning_gives_the_ids_that_it_lacks(
    tokenizer, caplog
):
    folder = saved(tiny_model("tied", ROWS), tokenizer)
    Path(folder, "chat_template.jinja").write_text(TEMPLATE)
    options = {"source": write_jsonl("in.jsonl", ["a"]), "size": 300, "tokenizer": tokenizer}
    reduce_model(folder, tokpack.select_vocab(lossless=True, **options), "first")
    assert transformers.AutoTokenizer.from_pretrained("first").chat_template == TEMPLATE
    keep = json.loads(caplog.text.split("keep=")[1].split(".")[0])
    caplog.clear()
    reduce_model(folder, tokpack.select_vocab(lossless=True, keep=keep, **options), "second")
    assert "chat template" not in caplog.text


def test_the_command_prints_sizes_as_a_table_or_as_json_alone(tokenizer, vocab):
    vocab.save("map")
    command = [
        "reduce-model",
        saved(tiny_model("tied", ROWS), tokenizer),
        "--vocab",
        "map",
        "--out",
    ]
    sizes = json.loads(CliRunner().invoke(app, [*command, "a", "--json"]).stdout)
    assert sizes["parameters"]["after"] == load("a").num_parameters()
    Path("b").mkdir()
    lines = [
        line.split()[:3] for line in CliRunner().invoke(app, [*command, "b"]).stdout.splitlines()
    ]
    assert lines[1:] == [[k, f"{v['before']:,}", f"{v['after']:,}"] for k, v in sizes.items()]
    assert folder_files("a") == folder_files("b")
    assert "with --out." in str(CliRunner().invoke(app, command[:-1]).exception)
    assert "with --vocab." in str(CliRunner().invoke(app, command[:2]).exception)


def test_what_cannot_be_reduced_is_refused_by_name_with_nothing_written(tokenizer, vocab):
    model, gone = tiny_model("untied", ROWS), min({*range(END)} - {*vocab.ids.tolist()})
    full = saved(model, tokenizer)
    saved(model, train_tokenizer(TEXTS[300:600]), "other")
    saved(model.model, tokenizer, "headless")
    saved(transformers.LlamaForSequenceClassification(model.config), tokenizer, "classifier")
    saved(model.model, tokenizer, "mislabelled")
    Path("mislabelled/config.json").write_bytes(Path("full/config.json").read_bytes())
    saved(model, tokenizer, "torn")
    Path("torn/model.safetensors").write_bytes(b"torn")
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=ROWS, **sizes))
    plain = tokpack.select_vocab(write_jsonl("in.jsonl", ["a"]), size=9, tokenizer=tokenizer)
    before = folder_files("."), sorted(Path().iterdir())
    for arguments, message in [
        (("other", vocab), r"another tokenizer \(.*\) than that of other"),
        (
            (tiny_model("tied", 2000), vocab),
            "of 602 ids, .* has 2,000, so it was made for another tokenizer",
        ),
        ((full, plain), "not lossless.* lossless=True, .* reduce_head"),
        ((full, vocab.with_input([gone])), "not lossless"),
        (("headless", vocab), "headless has no usable head .* LlamaModel"),
        (("classifier", vocab), "no usable head .* LlamaForSequenceClassification"),
        (("mislabelled", vocab), "no usable head.* lacks .*'lm_head.weight'"),
        ((model.model, vocab), "LlamaModel has no usable head"),
        ((t5, vocab), "T5ForConditionalGeneration, which is no causal"),
        (("torn", vocab), "Cannot load the model torn"),
        (
            (tiny_model("tied", ROWS, eos_token_id=gone), vocab),
            f"eos_token_id {gone}.* keep={gone}",
        ),
    ]:
        with pytest.raises(TokpackError, match=message):
            reduce_model(*arguments, "new/small")
    for out, message in {
        full: "no empty",
        "in.jsonl": "no empty",
        "in.jsonl/a": "Cannot write",
        "memory://a": "local",
    }.items():
        with pytest.raises(TokpackError, match=message):
            reduce_model(full, vocab, out)
    assert (folder_files("."), sorted(Path().iterdir())) == before


def test_a_model_whose_logits_would_change_is_refused(vocab):
    # This one reads its ids as numbers too, which no tensor's shape shows.
    model = tiny_model("tied", ROWS)
    model.model.embed_tokens.register_forward_hook(lambda _, ids, rows: rows + ids[0][..., None])
    with pytest.raises(TokpackError, match="logits differ"):
        reduce_model(model, vocab, "small")
    assert not Path("small").exists()


def test_a_save_that_fails_leaves_nothing(vocab, monkeypatch):
    def fill_the_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(VocabMap, "save", fill_the_disk)
    with pytest.raises(TokpackError, match="Cannot write to small: No space"):
        reduce_model(tiny_model("tied", ROWS), vocab, "small")
    assert not Path("small").exists()


def test_without_torch_both_functions_say_how_to_install_it():
    script = """
import sys
sys.modules["torch"] = None
import tokpack
for call in (lambda: tokpack.reduce_model("model", "map", "out"), lambda: tokpack.reduce_head(0, 0)):
    try:
        call()
    except tokpack.TokpackError as error:
        print(error)
"""
    assert run_python("-c", script).stdout.count("pip install 'tokpack[torch]'") == 2


def test_a_tokenizer_class_that_the_architecture_imposes_gives_the_reduced_ids(tokenizer):
    """For a Qwen2 config, AutoTokenizer rebuilds the tokenizer, whatever class its files name."""
    bpe = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    full = transformers.Qwen2Tokenizer(bpe["vocab"], [*map(tuple, bpe["merges"])])
    full.add_tokens(["<rare>", "<think>"])
    full.add_special_tokens({"eos_token": "<end>"})
    text = f"{COVERED} 12<think><end><|endoftext|>"
    folder, file = saved(tiny_model("qwen2", ROWS), full), write_jsonl("in.jsonl", [text])
    vocab = tokpack.select_vocab(
        file, size=SIZE, model=folder, lossless=True, special_tokens="parse"
    )
    reduce_model(folder, vocab, "small")
    small = transformers.AutoTokenizer.from_pretrained("small")
    assert (len(small), small.eos_token) == (SIZE, "<end>")
    assert vocab.restore(small.encode(text)).tolist() == full.encode(text)


def test_added_tokens_that_a_template_can_write_are_kept_or_warned_about(tokenizer, caplog):
    full = copy.deepcopy(tokenizer)
    full.add_tokens(["<think>", "<unused>"])
    options = {"source": write_jsonl("in.jsonl", ["a"]), "size": 300, "lossless": True}
    of_base = tokpack.select_vocab(tokenizer=full, **options)
    full.chat_template = "{% if thinks %}<think>{% endif %}{{ messages[0].content }}"
    folder = saved(tiny_model("tied", ROWS), full)
    reduce_model(folder, tokpack.select_vocab(model=folder, **options), "kept")
    small = transformers.AutoTokenizer.from_pretrained("kept")
    assert small.tokenize("<think>") == ["<think>"] and "<unused>" not in small.get_vocab()
    assert "chat template" not in caplog.text
    reduce_model(folder, of_base, "warned")
    assert re.search("chat template .*<think>.* keep=.*602", caplog.text)


def needs(name):
    return getattr(transformers, name, None) or pytest.skip(f"This transformers has no {name}.")


def test_a_model_that_also_sees_images_is_reduced_whole(tokenizer):
    kind = needs("Qwen3_5ForConditionalGeneration")
    bpe = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    own = transformers.Qwen3_5Tokenizer(bpe["vocab"], [*map(tuple, bpe["merges"])])
    roles = ["image", "video", "vision_start", "vision_end"]
    own.add_tokens(roles := [f"<{role}>" for role in roles], special_tokens=True)
    ids = {f"{role[1:-1]}_token_id": own.convert_tokens_to_ids(role) for role in roles}
    text = tiny_model("qwen3_5_text", ROWS, layer_types=["full_attention"]).config.to_dict()
    vision = {"depth": 1, "num_heads": 2, "num_position_embeddings": 4, "patch_size": 2}
    vision |= dict.fromkeys(["hidden_size", "intermediate_size", "out_hidden_size"], 16)
    full = kind(transformers.Qwen3_5Config(text_config=text, vision_config=vision, **ids)).eval()
    folder, file = saved(full, own), write_jsonl("in.jsonl", [COVERED])
    vocab = tokpack.select_vocab(file, size=SIZE, model=folder, lossless=True)
    reduce_model(folder, vocab, "small")
    expected = logits(full, vocab.ids[300:305].tolist())[:, vocab.ids]
    whole = kind.from_pretrained("small")
    for small in (whole, transformers.AutoModelForCausalLM.from_pretrained("small")):
        torch.testing.assert_close(logits(small, [*range(300, 305)]), expected)
    assert vocab.ids[whole.config.image_token_id] == ids["image_token_id"]


@pytest.mark.parametrize("per_layer_rows", [ROWS, 2 * ROWS])
def test_the_embeddings_of_each_layer_are_cut_too(vocab, per_layer_rows):
    needs("Gemma4ForCausalLM")
    sizes = {"hidden_size_per_layer_input": 4, "global_head_dim": 8}
    full = tiny_model("gemma4_text", ROWS, vocab_size_per_layer_input=per_layer_rows, **sizes)
    reduce_model(full, vocab, "small")
    expected = logits(full, vocab.ids[-9:].tolist())[:, vocab.ids]
    torch.testing.assert_close(logits(load("small"), [*range(SIZE - 9, SIZE)]), expected)
    short = tiny_model("gemma4_text", ROWS, vocab_size_per_layer_input=END, **sizes)
    with pytest.raises(TokpackError, match="per_layer.weight does not have one entry for each"):
        reduce_model(short, vocab, "other")


def test_a_folder_whose_tokenizer_would_load_as_another_is_not_published(tokenizer):
    # With all of Qwen2's special tokens, only its way of splitting text differs.
    full = copy.deepcopy(tokenizer)
    full.add_tokens(["<|endoftext|>"], special_tokens=True)
    file = write_jsonl("in.jsonl", TEXTS[:20])
    vocab = tokpack.select_vocab(file, size=512, tokenizer=full, lossless=True)
    if transformers.__version__.startswith("4."):  # It heeds the class that the files name.
        assert reduce_model(tiny_model("qwen2", ROWS), vocab, "small", tokenizer=full)
        return
    with pytest.raises(TokpackError, match="qwen2 .* Qwen2Tokenizer, which gives other ids"):
        reduce_model(tiny_model("qwen2", ROWS), vocab, "small", tokenizer=full)
    assert not Path("small").exists()


def test_a_folder_whose_weights_would_load_as_others_is_not_published(vocab, monkeypatch):
    save = transformers.LlamaForCausalLM.save_pretrained

    def save_zeros(model, folder):
        save(model, folder, state_dict={k: 0 * v for k, v in model.state_dict().items()})

    monkeypatch.setattr(transformers.LlamaForCausalLM, "save_pretrained", save_zeros)
    with pytest.raises(TokpackError, match="does not load as it was saved: .*embed_tokens"):
        reduce_model(tiny_model("untied", ROWS), vocab, "small")
    assert not Path("small").exists()

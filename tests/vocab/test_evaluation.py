import json
import math
from pathlib import Path

import pytest
import transformers
from click.testing import CliRunner

import tokpack
from tokpack import TokpackError, VocabMap, reduce_model
from tokpack.cli import app

from model_support import logits, tiny_model
from support import SMOL, auto_tokenizer, write_jsonl

TEXTS = ["The walrus met another walrus.", "Grüße, 世界", "a", "It is a long way to the sea. " * 4]
WINDOW = 48


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A random model with SmolLM2's tokenizer in full/, and a lossless map in map/."""
    home = tmp_path_factory.mktemp("evaluation")
    tiny_model("tied", 49152, max_position_embeddings=WINDOW).save_pretrained(home / "full")
    auto_tokenizer(SMOL).save_pretrained(home / "full")
    file = write_jsonl(home / "in.jsonl", ["system\nuser\nassistant\nThe sea is a way."])
    tokpack.select_vocab(file, size=384, model=home / "full", lossless=True).save(home / "map")
    return home


def plain_scores(folder, pairs):
    """Each pair is a context, and the text that is scored after it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    bits = []
    for context, text in pairs:
        ids = tokenizer.encode(context) + tokenizer.encode(text)
        for position in range(len(tokenizer.encode(context)), len(ids)):
            start = (position - 1) // (WINDOW - 1) * (WINDOW - 1)
            chances = logits(model, ids[start:position])[-1].softmax(-1)
            bits.append(-math.log2(chances[ids[position]]))
    return sum(bits) / sum(len(text.encode()) for _, text in pairs), len(bits)


def check(table, home, pairs):
    for when, folder in {"before": home / "full", "after": "small"}.items():
        found = table["bits_per_byte"][when], table["tokens"][when]
        assert found == pytest.approx(plain_scores(folder, pairs), rel=1e-5)
    assert table["tokens"]["after"] > table["tokens"]["before"]


def test_bits_per_byte_of_texts_equal_a_direct_computation(home):
    files = [write_jsonl("a.jsonl", [*TEXTS[:2], ""]), write_jsonl("b.jsonl", TEXTS[2:])]
    model = transformers.AutoModelForCausalLM.from_pretrained(home / "full", attention_dropout=0.5)
    table = reduce_model(model.train(), home / "map", "small", evaluate=files)
    check(table, home, [("<|im_start|>", text) for text in TEXTS])
    assert model.training


def test_the_command_scores_the_answers_of_chats_and_prints_them(home):
    prompt, answers = [{"role": "user", "content": "Who?"}], TEXTS[:3]
    chats = [{"messages": [*prompt, {"role": "assistant", "content": a}]} for a in answers]
    command = ["reduce-model", f"{home}/full", "--vocab", f"{home}/map", "--evaluate"]
    command += [str(write_jsonl("chats.jsonl", chats)), "--out"]
    printed = CliRunner().invoke(app, [*command, "small", "--json"], catch_exceptions=False).stdout
    table = json.loads(printed)
    context = auto_tokenizer(SMOL).apply_chat_template(
        prompt, tokenize=False, add_generation_prompt=True
    )
    check(table, home, [(context, answer) for answer in answers])
    before, after = table["bits_per_byte"].values()
    line = CliRunner().invoke(app, [*command, "again"]).stdout.splitlines()[-2].split()
    assert line == ["bits_per_byte", f"{before:.3f}", f"{after:.3f}", f"{after / before - 1:+.1%}"]


def test_a_warning_counts_each_record_once_though_two_tokenizers_read_it(home, caplog):
    chat = {"prompt": "Who?", "completion": "A walrus.", "topic": "sea"}
    reduce_model(home / "full", home / "map", "small", evaluate=write_jsonl("in.jsonl", [chat]))
    assert "'topic' (1 record)" in caplog.text


def test_what_cannot_be_scored_is_refused_with_nothing_written(home):
    full, vocab = home / "full", VocabMap.load(home / "map")
    narrow = transformers.AutoModelForCausalLM.from_pretrained(full)
    tokpack.reduce_head(narrow, vocab)
    for model, records, message in [
        (full, [""], "evaluate takes files .* no text and no answer"),
        (full, [{"input_ids": [5, 6]}], "hold ids"),
        (full, [{"text": [5, 6]}], "hold ids"),
        (full, [{"body": "a"}], "evaluate takes files of chats, or of texts in the column 'text'"),
        (tiny_model("tied", 49152), TEXTS, "evaluate needs the model's tokenizer"),
        (narrow, TEXTS[:1], r"is inf.* reduce_head\(model, None\)"),
    ]:
        with pytest.raises(TokpackError, match=message):
            reduce_model(model, vocab, "small", evaluate=write_jsonl("in.jsonl", records))
        assert not Path("small").exists()

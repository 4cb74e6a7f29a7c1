import copy
import math

import pytest
import transformers

import tokpack
from tokpack import TokpackError, VocabMap, reduce_head

from model_support import KINDS, logits, tiny_model, torch
from support import GPT2, ROOT, folder_files, write_jsonl

EOS = [40, 99]
VOCAB = VocabMap([*range(1, 99, 3), 99], 100)
OTHER = VocabMap([*range(0, 99, 4), 99], 100)
PROMPT = [3, 5, 8, 13]  # The input may hold any id.


def restricted(full, vocab):
    expected = torch.full_like(full, -math.inf)
    expected[..., vocab.ids] = full[..., vocab.ids]
    return expected


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "settings",
    [{}, {"do_sample": True, "top_k": 9, "top_p": 0.9, "temperature": 2.0}, {"num_beams": 3}],
    ids=["greedy", "sampled", "beams"],
)
def test_generation_equals_the_full_models_when_that_is_restricted_to_the_map(kind, settings):
    model = tiny_model(kind, 112, eos_token_id=EOS, pad_token_id=0)

    def generate():
        torch.manual_seed(1)
        prompts = torch.tensor([PROMPT, PROMPT[::-1], [50, 60, 70, 80]])
        return model.generate(prompts, max_new_tokens=10, **settings).tolist()

    def restrict(model, inputs, output):
        output.logits = restricted(output.logits, VOCAB)

    free = generate()
    with model.register_forward_hook(restrict):
        expected = generate()
    assert reduce_head(model, VOCAB) is model
    assert generate() == expected != free


@pytest.mark.parametrize("kind", KINDS)
def test_swapping_restoring_and_saving_leave_the_full_model_whole(kind):
    model = tiny_model(kind, 100)
    full = logits(model, PROMPT)
    model.save_pretrained("before")
    for vocab in (VOCAB, OTHER, VOCAB.with_input(torch.tensor([PROMPT]))):
        reduce_head(model, vocab)
        torch.testing.assert_close(logits(model, PROMPT), restricted(full, vocab))
    model.save_pretrained("after")
    assert folder_files("after") == folder_files("before")
    twin = copy.deepcopy(model)
    for _ in range(2):
        assert torch.equal(logits(reduce_head(model, None), PROMPT), full)
    torch.testing.assert_close(logits(twin, PROMPT), restricted(full, vocab))
    assert torch.equal(logits(reduce_head(twin, None), PROMPT), full)


def test_only_the_kept_rows_are_multiplied():
    from torch.utils.flop_counter import FlopCounterMode

    head = reduce_head(tiny_model("bias", 100), VOCAB).get_output_embeddings()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        head(torch.ones(1, 16))
    assert counter.get_total_flops() == 2 * 16 * len(VOCAB)


def test_it_follows_weights_that_are_loaded_cast_or_trained():
    model, full = reduce_head(tiny_model("bias", 100), VOCAB), tiny_model("bias", 100)
    ids = torch.tensor([[1, 4, 7, 10]])
    with torch.inference_mode():
        model(ids)
    torch.nn.init.normal_(full.lm_head.weight)
    model.load_state_dict(full.state_dict())
    torch.testing.assert_close(logits(model, PROMPT), restricted(logits(full, PROMPT), VOCAB))
    model.double(), full.double()
    torch.testing.assert_close(logits(model, PROMPT), restricted(logits(full, PROMPT), VOCAB))

    loss, *_ = model(ids, labels=ids, return_dict=False)
    expected = torch.nn.functional.cross_entropy(
        restricted(full(ids).logits[0, :-1], VOCAB), ids[0, 1:]
    )
    assert loss.item() == pytest.approx(expected.item())
    for each, its_loss in ((model, loss), (full, expected)):
        its_loss.backward()
        torch.optim.SGD(each.parameters(), 0.1, fused=True).step()
    found, wanted = logits(model, PROMPT), restricted(logits(full, PROMPT), VOCAB)
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=0)


def test_a_model_that_was_made_in_inference_mode_is_reduced_too():
    with torch.inference_mode():
        model = tiny_model("tied", 100)
        expected = restricted(logits(model, PROMPT), VOCAB)
        torch.testing.assert_close(logits(reduce_head(model, VOCAB), PROMPT), expected)


def test_a_replaced_head_is_an_error_until_it_is_reduced_again():
    model = reduce_head(tiny_model("untied", 100), VOCAB)
    model.set_output_embeddings(torch.nn.Linear(16, 100))
    with pytest.raises(TokpackError, match="replaced after reduce_head"):
        logits(model, PROMPT)
    assert logits(reduce_head(model, VOCAB), PROMPT).isfinite().sum() == 4 * len(VOCAB)


def test_a_lacking_eos_gets_a_warning(caplog):
    reduce_head(tiny_model("tied", 100, eos_token_id=[2, 99]), VOCAB)
    assert "lacks the EOS ids 2 of" in caplog.text


def test_another_tokenizers_map_is_refused_and_the_model_stays_as_it_was(tiny):
    file = write_jsonl("in.jsonl", ["1 2"])
    own = tokpack.select_vocab(file, size=5, tokenizer=tiny)
    tiny_model("tied", 100).save_pretrained("model")
    transformers.AutoTokenizer.from_pretrained(tiny).save_pretrained("model")
    model = reduce_head(transformers.AutoModelForCausalLM.from_pretrained("model"), own)
    renamed = transformers.AutoTokenizer.from_pretrained(tiny)
    vocab = {f"w{token}": i for token, i in renamed.get_vocab().items() if i < 97}
    renamed.backend_tokenizer.model = type(renamed.backend_tokenizer.model)(
        renamed.get_added_vocab() | vocab, "<unk>"
    )
    before = logits(model, PROMPT)
    for vocab, message in [
        (
            tokpack.select_vocab(file, size=5, tokenizer=renamed),
            r"another tokenizer \(tiny, with 100",
        ),
        (tokpack.select_vocab(file, size=5), f"another tokenizer .{GPT2}"),
        (VocabMap([1], 32000), "of 32,000 ids, and the head of model has 100"),
        (VocabMap([1, 100]), "the id 100, but the head of model has only 100 rows"),
        ([1, 2], "must be a VocabMap or its path"),
    ]:
        with pytest.raises(TokpackError, match=message):
            reduce_head(model, vocab)
    assert torch.equal(logits(model, PROMPT), before)


def test_a_model_with_no_usable_head_is_refused_by_name():
    class Adapted(torch.nn.Linear):
        def forward(self, hidden):
            return super().forward(hidden) + 1

    adapted = tiny_model("untied", 100)
    adapted.set_output_embeddings(Adapted(16, 100))
    for model, message in [
        (adapted.model, "LlamaModel has no usable head"),
        (adapted, "LlamaForCausalLM has no usable head: its Adapted"),
        (tiny_model("tied", 100).to("meta"), "weights in memory"),
        (GPT2, "must be a transformers model, not str"),
    ]:
        with pytest.raises(TokpackError, match=message):
            reduce_head(model, VOCAB)


def test_the_documented_loss_on_reduced_labels_is_a_direct_one():
    model = tiny_model("llama", 100)
    ids = torch.tensor([[3, 4, 8, 10, 13, 99]])
    batch = {"input_ids": ids, "labels": torch.tensor([[-100, 1, -100, 3, 4, 33]])}
    kept = model(ids).logits[0, :-1][:, VOCAB.ids]
    direct = torch.nn.functional.cross_entropy(kept, batch["labels"][0, 1:])
    page = (ROOT / "docs/small-models.md").read_text()
    source = page[page.index("def loss_of(") :].partition("\n\n\n")[0]
    exec(source, names := {})
    assert torch.isclose(names["loss_of"](reduce_head(model, VOCAB), batch, VOCAB), direct)

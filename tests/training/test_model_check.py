"""`check_model` beside a plain comparison of logits, on tiny models with random weights."""

import copy
import functools
import random
import re
import sys
from dataclasses import replace

import numpy as np
import pytest
import transformers

import tokpack
from tokpack import Collator, DiffusionCollator, TokpackError, check_model
from tokpack.training.diffusion.collator import _warn_once

from support import write_jsonl

torch = pytest.importorskip("torch")

MASK = 63
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
DELTA_NET = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 2},
    "mixtral": EXPERTS,
    "qwen3_moe": QWEN_EXPERTS,
    "gemma3_text": {"head_dim": 16, "sliding_window": 2},
    "phi3": {},
    "gpt2": {},
    "gpt_neox": {},
    "gpt_oss": {"head_dim": 16, "sliding_window": 4, **EXPERTS},
    "qwen3_5_text": DELTA_NET,
    "qwen3_next": {"shared_expert_intermediate_size": 16, **DELTA_NET, **QWEN_EXPERTS},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "mamba_n_heads": 4,
        "mamba_d_state": 8,
        "mamba_chunk_size": 8,
        "shared_intermediate_size": 16,
        **EXPERTS,
    },
    "qwen2_5_vl": {},
    "bloom": {},
    "mamba": {"state_size": 4},
}
LEAKING = ["qwen3_5_text", "qwen3_next", "lfm2", "granitemoehybrid", "qwen2_5_vl", "bloom", "mamba"]
FULL, BLOCK = DiffusionCollator(MASK), DiffusionCollator(MASK, "block", block_size=4)
COLLATORS = {
    "causal": Collator(),
    "flatten": Collator(flatten=True),
    "full": FULL,
    "full-additive": replace(FULL, attention="additive"),
    "block": BLOCK,
    "block-additive": replace(BLOCK, attention="additive", clean_attention="causal"),
}


def new_model(family="llama", attention=None, **settings):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"This transformers has no {family}.")
    if family == "mamba":  # It imports `kernels`, which needs a newer Hub client than the oldest.
        pytest.importorskip("kernels", exc_type=ImportError)
    settings, kind = SIZES | FAMILIES.get(family, {}) | settings, transformers.AutoModelForCausalLM
    if family == "qwen2_5_vl":
        rope = {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        settings = {"text_config": settings | rope, "vision_config": vision}
        kind = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    return kind.from_config(config, attn_implementation=attention).eval()


model_of = functools.cache(new_model)


pytestmark = pytest.mark.usefixtures("one_thread")


def complaint(model, collator=None):
    try:
        return check_model(model, collator)
    except TokpackError as error:
        return str(error)


@torch.no_grad()
def is_right(model, collator):
    """Change each token of a batch in turn: the logits that move must be those that may see it.

    One document has positions 0 to 3, and the other 4 to 11, which are two blocks.
    """
    batch = collator([{"input_ids": list(range(10, 22)), "seq_lengths": [4, 8]}])
    inputs = {k: v for k, v in batch.items() if k not in ("labels", "t", "loss_weights")}
    ids = torch.arange(10, 10 + inputs.pop("input_ids").shape[1])[None]

    def moves(changed, watched):
        other = ids.clone()
        other[0, changed] += 25
        a, b = (model(input_ids=i, **inputs).logits for i in (ids, other))
        return (a - b)[0, watched].abs().max() > 2e-6

    try:
        is_apart = not moves(3, slice(4, 12)) and moves(8, 9)
    except (RuntimeError, ValueError, IndexError):  # The model takes no mask of this shape.
        return False
    if isinstance(collator, Collator) or not is_apart:
        return is_apart
    if collator.mode == "full":
        return moves(9, 8)
    return moves(9, 8) and moves(12 + 7, 8) and not moves(12 + 8, 8) and not moves(7, 8)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_verdict_is_that_of_a_direct_comparison_of_logits(family):
    model = model_of(family)
    verdicts = {name: complaint(model, c) is None for name, c in COLLATORS.items()}
    assert verdicts == {name: is_right(model, c) for name, c in COLLATORS.items()}
    if family in LEAKING:
        assert not verdicts["causal"]
    else:
        assert verdicts["full-additive"] and verdicts["block-additive"]


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_neither_hides_a_leak_nor_makes_one(family):
    model = copy.deepcopy(model_of(family)).bfloat16()
    if not is_right(model_of(family), Collator()):
        assert 'packing="none"' in complaint(model)
    else:
        check_model(model)
    if family == "gpt_oss":
        assert "sees its answer" in complaint(model, BLOCK)
        if transformers.__version__.startswith("4."):  # It fails on a float32 mask in bfloat16.
            assert "gives no logits" in complaint(model, COLLATORS["block-additive"])
        else:
            check_model(model, COLLATORS["block-additive"])


class Averager(torch.nn.Module):
    """A model that is not from transformers. A token's logits are a mean over those that it sees."""

    def __init__(self, sees, after=lambda logits: logits):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.sees, self.after = torch.nn.Embedding(64, 64), sees, after

    def forward(self, input_ids, position_ids, attention_mask=None):
        weights = self.sees(position_ids, attention_mask).float()
        return self.after(weights @ self.table(input_ids) / weights.sum(-1, keepdim=True))


def causal(positions, _=None):
    documents = (positions == 0).cumsum(1)
    return (documents[:, :, None] == documents[:, None]).tril()


@pytest.mark.parametrize("flatten", [False, True])
def test_rounding_that_differs_from_run_to_run_is_told_from_a_leak(flatten):
    def rounded(logits):
        return (logits * (1 + torch.randn_like(logits) / 256)).bfloat16()

    def leaky(positions, _):
        return causal(positions) + torch.ones(2 * positions.shape[1:]).tril() / 20

    check_model(Averager(causal, rounded), Collator(flatten))
    assert "see each other" in complaint(Averager(leaky, rounded), Collator(flatten))


def test_a_document_must_not_see_the_next_one_either():
    def with_later_documents(positions, _):
        documents = (positions == 0).cumsum(1)
        return causal(positions) | (documents[:, :, None] < documents[:, None])

    assert "see each other" in complaint(Averager(with_later_documents))


@pytest.mark.parametrize(
    ("queries", "keys", "seen", "fault"),
    [
        (slice(6, 9), 15 + 8, True, "sees its answer"),
        (slice(15), 15 + 11, True, "or the text after it"),
        (slice(15), slice(15, 30), False, "cannot see the clean blocks before it"),
        (slice(6, 9), 9, True, "noised blocks see each other"),
        (6, slice(7, 9), False, "cannot see the noised tokens after it"),
        (slice(15), 15, True, "the documents of a row see each other"),
    ],
)
def test_each_way_to_disobey_a_block_mask_is_named(queries, keys, seen, fault):
    def sees(_, mask):
        mask = mask[:, 0].clone()
        mask[:, queries, keys] = seen
        return mask

    assert fault in complaint(Averager(sees), BLOCK)


def test_a_model_that_makes_its_own_mask_gets_blocks_of_the_collators_size():
    def blocks_of_four(positions, _):
        half = positions[:, : positions.shape[1] // 2]
        rows = [{"input_ids": [5] * len(row), "position_ids": row.tolist()} for row in half]
        return BLOCK(rows)["attention_mask"][:, 0]

    check_model(Averager(blocks_of_four), replace(BLOCK, attention="none"))
    assert complaint(Averager(blocks_of_four), replace(BLOCK, attention="none", block_size=2))


@pytest.mark.parametrize("collator", [Collator(), FULL, BLOCK], ids=["causal", "full", "block"])
@pytest.mark.parametrize("after", [torch.zeros_like, torch.ones_like, torch.rand_like])
def test_a_model_whose_logits_ignore_its_input_fails(after, collator):
    assert "logits ignore" in complaint(Averager(causal, after), collator)


def test_a_model_whose_attention_starts_at_zero_cannot_pass():
    model = new_model()
    for layer in model.model.layers:
        torch.nn.init.zeros_(layer.self_attn.o_proj.weight)
    assert "after a few steps" in complaint(model)


def test_logits_that_are_nan_fail_and_those_of_a_reduced_head_do_not():
    assert "NaN" in complaint(Averager(causal, lambda logits: logits * torch.nan))
    vocab = tokpack.VocabMap([2, 5, 7])
    check_model(tokpack.reduce_head(new_model(), vocab))
    assert "see each other" in complaint(tokpack.reduce_head(new_model("bloom"), vocab))


@pytest.mark.parametrize(
    ("family", "attention", "collator", "remedy"),
    [
        ("gpt_oss", None, BLOCK, "additive"),
        ("llama", "eager", FULL, "additive"),
        ("llama", "sdpa", replace(BLOCK, attention="none"), "dense"),
        ("llama", "sdpa", replace(FULL, attention="flex"), "dense"),
        ("llama", "flex_attention", replace(FULL, attention="none"), "flex"),
    ],
)
def test_the_attention_that_the_message_names_passes(family, attention, collator, remedy):
    model = new_model(family, attention, num_hidden_layers=1)
    assert re.findall(r'attention="(\w+)"', complaint(model, collator)) == [remedy]
    check_model(model, replace(collator, attention=remedy))


def test_flatten_is_the_remedy_for_a_model_that_reads_only_the_arguments_of_one_row():
    class Varlen(Averager):
        def forward(self, input_ids, seq_idx):
            positions = 1 - seq_idx.diff(prepend=seq_idx[:, :1]) * (len(input_ids) == 1)
            return super().forward(input_ids, positions)

    class OnlyOneRow(Varlen):
        def forward(self, input_ids, seq_idx):
            return super().forward(input_ids, seq_idx.view(1, input_ids.shape[1]))

    for model in (Varlen(causal), OnlyOneRow(causal)):
        assert "Give the collator flatten=True" in complaint(model)
        check_model(model, Collator(flatten=True))


def test_the_model_gets_the_batch_and_nothing_else():
    class Recording(Averager):
        def forward(self, input_ids, position_ids, **others):
            names.update(others)
            return super().forward(input_ids, position_ids, others.get("attention_mask"))

    class Strict(Averager):
        def forward(self, input_ids, position_ids, use_cache, **others):
            assert not others
            return super().forward(input_ids, position_ids)

    names = set()
    check_model(Recording(lambda _, mask: mask[:, 0]), FULL)
    assert names == {"attention_mask"}
    assert "Leave 'seq_idx', 'cu_seq_lens_q'" in complaint(Strict(causal))


@pytest.mark.parametrize("flatten", [False, True])
def test_unpacked_rows_are_the_remedy_for_a_model_that_always_leaks(flatten, tiny):
    model = new_model("lfm2", vocab_size=1000)
    assert 'packing="none"' in complaint(model, Collator(flatten))
    data = write_jsonl("in.jsonl", [[5, 6, 7], [8, 9, 10, 11, 12]])
    options = {"tokenizer": tiny, "seq_len": 16, "doc_eos": False, "packing": "none"}
    rows = list(tokpack.load_dataset("packed_text", data_files=data, split="train", **options))
    together = model(**Collator()(rows)).logits
    for logits, ids in zip(together, ([5, 6, 7], [8, 9, 10, 11, 12]), strict=True):
        torch.testing.assert_close(logits[: len(ids)], model(torch.tensor([ids])).logits[0])


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_the_model_and_every_random_state_are_left_as_they_were(family):
    def draw(*_):
        torch.rand(1), np.random.rand(), random.random()

    def state():
        return (
            [module.training for module in model.modules()],
            {name: value.tolist() for name, value in model.state_dict().items()},
            [(weight.requires_grad, weight.grad) for weight in model.parameters()],
            (torch.get_rng_state().tolist(), torch.is_grad_enabled(), model.config.to_dict()),
            (np.random.get_state()[1].tolist(), np.random.get_state()[2:], random.getstate()),
        )

    model = new_model(family).train()  # GPT-2 has dropout.
    model.transformer.h[0].eval().mlp.train()
    model.register_forward_hook(draw)
    before = state()
    assert (complaint(model) is None) == (family == "gpt2")
    assert state() == before


def test_the_collator_keeps_its_settings_its_noise_and_its_warning(caplog):
    settings = {"sections": {"total": {}}, "seed": 3, "epoch": 2, "return_tensors": "np"}
    collator = DiffusionCollator(MASK, "block", t_range=(0.2, 0.6), **settings)
    row = {"input_ids": [5] * 40, "block_idx": [0] * 40, "block_section": ["total"]}
    before, noised = copy.deepcopy(collator), collator([row])["input_ids"].tolist()
    _warn_once.cache_clear()
    caplog.clear()
    check_model(model_of("llama"), collator)
    check_model(model_of("llama"), Collator(return_tensors="np", block_section=True, eos_id=2))
    assert collator == before and not caplog.records
    assert collator([row])["input_ids"].tolist() == noised
    assert "no seq_lengths" in caplog.text


def test_two_ids_for_text_are_enough():
    check_model(new_model(vocab_size=3), DiffusionCollator(1, "block", block_size=2))
    assert "see each other" in complaint(new_model("bloom", vocab_size=2, eos_token_id=1))
    assert "two or more ids" in complaint(
        new_model(vocab_size=2, eos_token_id=1), DiffusionCollator(1)
    )


class Adapted(torch.nn.Module):
    """As in PEFT, calls and attributes go to the model inside, whose embedding is wrapped too."""

    def __init__(self, model):
        super().__init__()
        model.set_input_embeddings(torch.nn.Sequential(model.get_input_embeddings()))
        self.base_model = model

    def forward(self, *args, **kwargs):
        return self.base_model(*args, **kwargs)

    def __getattr__(self, name):
        return self._modules.get(name) or getattr(self._modules["base_model"], name)


def compiled(model):
    return torch.compile(model, backend=lambda *_: pytest.fail("The check compiled the model."))


def compiled_in_place(model):
    model.compile(backend=lambda *_: pytest.fail("The check compiled the model."))
    return model


@pytest.mark.parametrize("wrap", [Adapted, compiled, compiled_in_place, torch.nn.DataParallel])
def test_a_wrapped_model_gets_the_verdict_of_the_model_inside(wrap):
    check_model(wrap(new_model()))
    assert "see each other" in complaint(wrap(new_model("bloom")))


def test_one_rank_can_check_a_distributed_model_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = torch.nn.parallel.DistributedDataParallel(Averager(causal))
        model.register_forward_pre_hook(lambda *_: pytest.fail("It would wait for other ranks."))
        check_model(model)
    finally:
        torch.distributed.destroy_process_group()


def test_arguments_of_the_wrong_kind_are_refused():
    model = model_of("llama")
    assert "loaded torch model, not str" in complaint("gpt2")
    assert "DiffusionCollator(...), not type" in complaint(model, Collator)
    assert "resize_token_embeddings(65)" in complaint(model, DiffusionCollator(64))
    assert "no torch.nn.Embedding" in complaint(torch.nn.Linear(2, 2))
    assert "give logits for each token" in complaint(model.model)

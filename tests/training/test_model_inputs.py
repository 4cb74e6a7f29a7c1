"""`model(**batch)`, with nothing beside the batch, and all else that people do with one."""

import copy
import pickle
from itertools import pairwise

import pytest
import transformers
from training_support import MASK, tiny_llama

from tokpack import Collator, DiffusionCollator, TokpackError, check_model

from support import counting_documents, flat

torch = pytest.importorskip("torch")
tree_map_only = pytest.importorskip("torch.utils._pytree").tree_map_only
pytestmark = pytest.mark.usefixtures("one_thread")

IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")
DOCUMENTS = counting_documents([5, 7, 3, 4, 2])
ROWS = [
    {"input_ids": flat(documents), "seq_lengths": list(map(len, documents))}
    for documents in (DOCUMENTS[:2], DOCUMENTS[2:])
]
COLLATORS = pytest.mark.parametrize(
    "collate",
    [Collator(), Collator(flatten=True), Collator(pad_to=16)],
    ids=["rows", "flat", "wide"],
)
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 100, "num_hidden_layers": 2, "initializer_range": 0.3}
ROPE = {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]}, "head_dim": 16}
MODELS = {
    "llama": TEXT,
    "gpt2": TEXT,
    "qwen3_vl": {
        "text_config": TEXT | ROPE | {"num_key_value_heads": 2},
        "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2},
    },
    "llava": {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": SIZES | {"model_type": "clip_vision_model", "num_hidden_layers": 1},
    },
}


def new_model(family):
    torch.manual_seed(0)
    is_text = MODELS[family] is TEXT
    kind = (
        transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageTextToText
    )
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(MODELS[family]))
    return kind.from_config(config).eval()


def loss_alone(model):
    """That of the documents taken one at a time."""
    losses = []
    for ids in map(torch.tensor, DOCUMENTS):
        logits = model(input_ids=ids[None]).logits[0, :-1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none"))
    return pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)


@torch.no_grad()
@COLLATORS
@pytest.mark.parametrize("family", MODELS)
def test_the_loss_is_that_of_the_documents_taken_one_at_a_time(family, collate):
    model = new_model(family)
    assert model(**collate(ROWS)).loss.item() == loss_alone(model)
    check_model(model, collate)


def attend(q, k, v, softmax_scale=None, causal=False):
    """FlashAttention's function of a batch, whose tensors are [rows, tokens, heads, size]."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(q, k, v, is_causal=causal, scale=softmax_scale).transpose(1, 2)


def attend_varlen(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    softmax_scale=None,
    causal=False,
):
    edges = cu_seqlens_q.tolist()
    assert edges == cu_seqlens_k.tolist() and (edges[0], edges[-1]) == (0, len(q))
    assert cu_seqlens_q.dtype == torch.int32
    assert max_seqlen_q == max_seqlen_k == cu_seqlens_q.diff().max()
    documents = ([x[None, a:b] for x in (q, k, v)] for a, b in pairwise(edges))
    return torch.cat([attend(*document, softmax_scale, causal)[0] for document in documents])


@pytest.fixture
def use_flash_attention(monkeypatch):
    """All of transformers' own way to the kernel runs. Only the kernel is a stand-in."""
    from transformers import modeling_flash_attention_utils as flash

    process = flash._lazy_define_process_function(attend_varlen)
    loaded = (attend, attend_varlen, None, None, None), (process, dict)
    if IS_TRANSFORMERS_4:
        loaded = loaded[0][:4], process
    monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda *_, **__: loaded)

    def use(model):
        for config in (model.config, model.config.get_text_config()):
            config._attn_implementation_internal = "flash_attention_2"

    return use


@torch.no_grad()
@COLLATORS
@pytest.mark.parametrize("family", MODELS)
def test_so_it_is_through_the_dispatch_to_flash_attention(family, collate, use_flash_attention):
    model = new_model(family).double()  # transformers would cast float32 for the kernel.
    expected = loss_alone(model)
    use_flash_attention(model)
    if (
        family == "gpt2" and IS_TRANSFORMERS_4
    ):  # It hands its kernel no positions and no boundaries.
        with pytest.raises(TokpackError, match="see each other"):
            check_model(model, collate)
        return
    assert model(**collate(ROWS)).loss.item() == expected
    check_model(model, collate)
    unmarked = {name: Collator()(ROWS)[name] for name in ("input_ids", "position_ids", "labels")}
    assert model(**unmarked, use_cache=False).loss.item() != expected


def as_lists(batch):
    return {name: torch.as_tensor(value).tolist() for name, value in batch.items()}


def test_a_padded_batch_has_the_boundaries_of_all_its_rows_and_of_its_padding():
    batch = as_lists(Collator()(ROWS))
    assert batch["cu_seq_lens_q"] == batch["cu_seq_lens_k"] == [0, 5, 12, 15, 19, 21, 24]
    assert batch["max_length_q"] == batch["max_length_k"] == 7
    assert batch["seq_idx"][1] == [2, 2, 2, 3, 3, 3, 3, 4, 4, 5, 5, 5]


def test_rows_of_one_document_get_boundaries_only_where_all_batches_must_be_alike():
    rows = [{"input_ids": [5, 6, 0], "seq_lengths": [2]}, {"input_ids": [7], "seq_lengths": [1]}]
    assert list(Collator()(rows)) == ["input_ids", "position_ids", "labels", "use_cache"]
    assert list(Collator(pad_to=16)(rows)) == list(Collator(pad_to=16)(ROWS))


def one_by_one(batch):
    for name in batch:
        batch[name] = batch[name].to("meta")
    return batch


@pytest.mark.parametrize(
    "move",
    [
        lambda batch: batch.to("meta"),
        lambda batch: batch.to(device="meta", non_blocking=True),
        lambda batch: {k: v.to("meta") for k, v in batch.items()},
        lambda batch: {k: v.to("meta") for k, v in batch.to("cpu").copy().items()},
        lambda batch: {k: v.cpu() for k, v in batch.items()} and batch.to("meta"),
        lambda batch: {k: v.to("meta") for k, v in pickle.loads(pickle.dumps(batch)).items()},
        lambda batch: tree_map_only(torch.Tensor, lambda v: v.to("meta"), batch),
        lambda batch: torch.save(batch, "batch.pt") or torch.load("batch.pt").to("meta"),
        one_by_one,
    ],
)
def test_a_batch_moves_to_a_device_and_gives_the_model_plain_numbers(move):
    given = {**move(Collator()(ROWS))}
    assert given.pop("use_cache") is False
    assert [type(given.pop(name)) for name in ("max_length_q", "max_length_k")] == [int, int]
    assert len(given) == 6 and all(tensor.is_meta for tensor in given.values())


def test_a_diffusion_batch_moves_too():
    assert all(tensor.is_meta for tensor in DiffusionCollator(MASK)(ROWS).to("meta").values())


def test_a_batch_comes_whole_from_a_worker_and_through_pinning(monkeypatch):
    from torch.utils.data._utils.pin_memory import pin_memory

    (batch,) = torch.utils.data.DataLoader(ROWS, 2, collate_fn=Collator(), num_workers=1)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)  # The real one needs a GPU.
    pinned = pin_memory(batch).to("cpu")
    assert as_lists(pinned) == as_lists(Collator()(ROWS)) and {**pinned}["use_cache"] is False


def test_accelerate_joins_and_cuts_batches_and_each_result_has_its_own_boundaries():
    utils = pytest.importorskip("accelerate.utils")
    rows = [ROWS[0], {"input_ids": [5] * 12, "seq_lengths": [10]}]
    joined = utils.concatenate([Collator()(ROWS), Collator()(rows)])
    assert as_lists(joined) == as_lists(Collator()(ROWS + rows))
    assert as_lists(utils.slice_tensors(joined, slice(2, 4))) == as_lists(Collator()(rows))
    assert as_lists(utils.slice_tensors(joined, slice(3, 4))) == as_lists(Collator()(rows[1:]))


def test_with_pad_to_a_step_is_compiled_once():
    model, graphs = tiny_llama(), []
    step = torch.compile(
        lambda batch: model(**batch).loss,
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
    )
    alone = [{"input_ids": document, "seq_lengths": [len(document)]} for document in DOCUMENTS]
    for rows in (ROWS, alone[:2], [ROWS[1], alone[0]]):
        batch = Collator(pad_to=16)(rows)
        assert step(batch).item() == pytest.approx(model(**batch).loss.item())
    assert len(graphs) == 1


def test_a_kernel_that_reads_the_longest_length_is_not_compiled_for_each():
    graphs = []
    step = torch.compile(
        lambda batch: batch["input_ids"] * batch["max_length_q"],
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
    )
    for length in range(8, 14):
        step(Collator(pad_to=16)([{"input_ids": [5] * length, "seq_lengths": [length]}]))
    assert len(graphs) == 2

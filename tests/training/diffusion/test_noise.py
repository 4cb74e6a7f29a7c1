"""Which tokens are noised, at which levels, and what they weigh."""

import dataclasses
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from training_support import MASK, chat_row, chat_rows

from tokpack import DiffusionCollator, TokpackError

BLOCK = {"mode": "block", "block_size": 3}
TEXT = chat_row([0, 60])
SCAFFOLDED = {
    "input_ids":     [1,    2,  3,  4,  5, 6, 7, 8, 9, 10, 11],
    "labels":        [-100, 2,  3,  4,  5, 6, 7, 8, 9, 10, 11],
    "scaffold_mask": [0,    0,  0,  0,  1, 0, 0, 1, 0, 1,  0],
    "block_idx":     [-1,   -1, -1, -1, 0, 0, 0, 1, 1, 1,  -1],
    "block_section": ["a", "b"],
    "seq_lengths": [11],
}  # fmt: skip


def collate(rows, **options):
    return DiffusionCollator(MASK, **{"seed": 0, "return_tensors": "np"} | options)(rows)


def blocks_of(row, **options):
    """The positions that may be noised, in groups that share a level."""
    t = collate([row], **options)["t"][0]
    return sorted(np.flatnonzero(t == level).tolist() for level in set(t) - {0})


@given(chat_rows(), st.sampled_from([{}, BLOCK]), st.integers(0, 2**32), st.booleans())
def test_prompts_padding_and_scaffold_are_never_noised_and_all_else_may_be(
    rows, options, seed, is_certain
):
    random = np.random.default_rng(seed)
    rows = [row | {"scaffold_mask": random.random(len(row["labels"])) < 0.3} for row in rows]
    batch = collate(rows, seed=seed, pad_id=98, t_range=(1 if is_certain else 0.2, 1), **options)
    length = batch["labels"].shape[1]
    clean, may = np.full((len(rows), length), 98), np.zeros((len(rows), length), bool)
    for number, row in enumerate(rows):
        clean[number, : len(row["input_ids"])] = row["input_ids"]
        for position in range(sum(row["seq_lengths"])):
            may[number, position] = (
                row["labels"][position] != -100 and not row["scaffold_mask"][position]
            )

    is_masked = batch["input_ids"][:, :length] == MASK
    assert not (is_masked & ~may).any() and np.array_equal(batch["t"] > 0, may)
    assert not is_certain or np.array_equal(is_masked, may)
    noised = np.where(is_masked, MASK, clean)
    assert np.array_equal(batch["input_ids"], np.hstack([noised, clean]) if options else noised)
    assert np.array_equal(batch["labels"], np.where(is_masked, clean, -100))
    assert not batch["loss_weights"][~is_masked].any()
    assert np.allclose(batch["loss_weights"][is_masked] * batch["t"][is_masked] * may.sum(), 1)


def test_a_document_has_one_level_in_full_mode_and_a_block_in_block_mode():
    row = chat_row([1, 4, 1, 1], [0, 4], padding=1)
    assert blocks_of(row) == [[1, 2, 3, 4, 6], [7, 8, 9, 10]]
    assert blocks_of(row, **BLOCK) == [[1, 2, 3], [4], [6], [7, 8, 9], [10]]


def test_documents_end_at_eos_id_or_where_positions_restart():
    row = {"input_ids": [5, 0, 6, 7, 0, 0], "attention_mask": [1.0, 1, 1, 1, 1, 0]}
    assert blocks_of(row) == [[0, 1, 2, 3, 4]]
    assert blocks_of(row, eos_id=0) == [[0, 1], [2, 3, 4]]
    assert blocks_of(row | {"position_ids": [0, 1, 2, 0, 1, 0]}) == [[0, 1, 2], [3, 4]]


def test_prose_and_the_end_token_around_a_scaffold_are_blocks_of_their_own():
    assert blocks_of(SCAFFOLDED, mode="block") == [[1, 2, 3], [5, 6], [8], [10]]
    assert blocks_of(SCAFFOLDED, mode="block", block_size=2) == [[1, 2], [3], [5, 6], [8], [10]]


def test_a_first_token_that_positions_hid_is_noised_in_a_text_but_not_in_a_prompt():
    row = chat_row([1, 2], [2, 1])
    assert blocks_of(row) == [[1, 2], [5]]
    assert blocks_of(row | {"position_ids": [0, 1, 2, 0, 1, 2]}) == [[0, 1, 2], [5]]


def test_a_batch_with_no_labels_at_all_has_no_first_token_to_noise():
    row = {"input_ids": [5, 6, 7], "labels": [-100] * 3, "position_ids": [0, 0, 1]}
    assert blocks_of(row) == []


def test_labels_in_the_ids_of_a_reduced_head_are_the_targets():
    row = {"input_ids": [40, 1, 30, 2], "labels": [-100, 1, -100, 7], "position_ids": [0, 1, 0, 1]}
    batch = collate([row], t_range=(1, 1))
    assert batch["labels"].tolist() == [row["labels"]]
    assert batch["input_ids"].tolist() == [[40, MASK, 30, MASK]]


def test_levels_cover_the_range_evenly_and_in_no_order():
    rows = [chat_row([3, 3] * 10)] * 5
    draws = [
        collate(rows, t_range=(0.2, 0.7), seed=seed, **BLOCK)["t"][:, 3::6] for seed in range(100)
    ]
    for levels in draws:
        assert np.allclose(np.sort(levels.ravel()), np.arange(0.205, 0.7, 0.01), atol=0.00501)
    assert np.allclose(np.mean(draws, axis=0), 0.45, atol=0.06)


def test_a_token_is_masked_as_often_as_its_level_says():
    batch = collate([chat_row([0, 5000])] * 8, attention="none")
    assert np.allclose((batch["labels"] != -100).mean(axis=1), batch["t"][:, 0], atol=0.025)


@pytest.mark.parametrize("rows, calls", [(1000, 1), (1, 1000)])
def test_a_section_has_its_own_noise_and_weight(rows, calls):
    sections = {
        "b": {"noise": [2, 1], "loss_weight": 3},
        "a": {"noise": [1, 3], "loss_weight": 0.5},
    }
    collator = DiffusionCollator(
        MASK, "block", sections=sections, seed=0, attention="none", return_tensors="np"
    )
    batches = []
    for collator.epoch in range(calls):
        batches.append(collator([SCAFFOLDED] * rows))
    t, weights = (np.vstack([batch[key] for batch in batches]) for key in ("t", "loss_weights"))
    share = np.linspace(0, 1, 1000)
    # Stratified levels follow their distribution more closely than lone ones can.
    margin = 0.02 if rows > 1 else 0.06
    for position, weight, cdf in [
        (5, 0.5, lambda x: 1 - (1 - x) ** 3),
        (8, 3, np.square),
        (10, 1, abs),
    ]:
        assert np.allclose(cdf(np.sort(t[:, position])), share, atol=margin)
        is_masked = weights[:, position] > 0
        assert is_masked.any()
        assert np.allclose((weights * t)[is_masked, position] * 7 * rows, weight)


def test_each_row_names_its_own_sections_and_an_invalid_answer_is_plain():
    rows = [SCAFFOLDED, SCAFFOLDED | {"block_section": ["", "a"]}]
    sections = {"a": {"loss_weight": 2}, "b": {"loss_weight": 3}}
    batch = collate(rows, mode="block", sections=sections, t_range=(1, 1))
    assert np.allclose(batch["loss_weights"][:, [1, 5, 8, 10]] * 14, [[1, 2, 3, 1], [1, 1, 2, 1]])


def test_a_block_that_opens_a_row_has_that_rows_section():
    row = {"input_ids": [5, 6], "seq_lengths": [2], "block_idx": [0, 1]}
    rows = [row | {"block_section": names} for names in (["a", "b"], ["b", "a"])]
    rows.insert(0, {"input_ids": [7], "seq_lengths": [1], "block_idx": [0], "block_section": [""]})
    sections = {"a": {"loss_weight": 2}, "b": {"loss_weight": 3}}
    batch = collate(rows, mode="block", sections=sections, t_range=(1, 1))
    assert np.allclose(batch["loss_weights"] * 5, [[1, 0], [2, 3], [3, 2]])


def test_a_symmetric_beta_is_scaled_to_the_range_and_is_not_uniform():
    options = {"mode": "block", "sections": {"a": {"noise": [2, 2]}, "b": {}}, "attention": "none"}
    t = collate([SCAFFOLDED] * 1000, t_range=(0.2, 0.7), **options)["t"]
    x = (np.sort(t[:, 5]) - 0.2) / 0.5
    assert np.allclose(3 * x**2 - 2 * x**3, np.linspace(0, 1, 1000), atol=0.02)


def test_seeded_noise_depends_on_the_seed_the_epoch_and_the_rows_alone():
    collator = DiffusionCollator(MASK, seed=1, return_tensors="np", **BLOCK)

    def noise(collator, row=TEXT):
        batch = collator([row])
        return batch["t"].tobytes(), (batch["labels"] == -100).tobytes()

    first = noise(collator)
    as_arrays = {name: np.array(values, np.int32) for name, values in TEXT.items()}
    assert first == noise(collator) == noise(pickle.loads(pickle.dumps(collator)), as_arrays)
    others = [
        noise(dataclasses.replace(collator, **change))
        for change in ({"seed": 2}, {"epoch": 1}, {"seed": None}, {"seed": None})
    ]
    others.append(noise(collator, TEXT | {"input_ids": TEXT["input_ids"][::-1]}))
    assert len({first, *others}) == 6


@pytest.mark.parametrize(
    "options, message",
    [
        ({"mode": "blocks"}, "Choose from 'full', 'block'"),
        ({"attention": None}, "Choose from 'dense'"),
        ({"mask_id": None}, "mask_id must be a whole number"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"block_size": 4}, 'block_size has no effect.*Set mode="block"'),
        ({"sections": "invoice"}, 'sections has no effect.*Set mode="block"'),
        ({"clean_attention": "causal"}, 'Set mode="block"'),
        ({"t_range": (0, 1)}, "low cannot be 0"),
        ({"t_range": (0.5, 0.4)}, "low <= high"),
        ({"t_range": 0.5}, r"must be \(low, high\)"),
        ({"attention": "flex", "return_tensors": "np"}, 'Set return_tensors="pt"'),
        (BLOCK | {"sections": 3}, "must be a Scaffold, a schema or an output folder"),
        ({"grid": "position"}, 'grid has no effect in "full" mode'),
        (BLOCK | {"grid": "position", "sections": "invoice"}, "A scaffold has blocks of its own"),
        (BLOCK | {"sections": "invoices"}, "no preset.*one of 'fast_ddrive', 'invoice'"),
        (BLOCK | {"sections": "./"}, "no dataset with a schema.json.*build it with a schema"),
        (BLOCK | {"sections": {"a": {"weight": 2}}}, "Did you mean 'loss_weight'"),
        (BLOCK | {"sections": {"a": {"noise": [0, 1]}}}, "both above 0"),
        (BLOCK | {"sections": {"a": 2}}, "must be a dict"),
    ],
)
def test_contradictory_settings_are_refused_when_made(options, message):
    with pytest.raises(TokpackError, match=message):
        DiffusionCollator(**{"mask_id": MASK} | options)


IN_PAIRS = chat_row([0, 4]) | {"block_idx": [0, 0, 1, 1]}


@pytest.mark.parametrize(
    "rows, options, message",
    [
        ([TEXT, chat_row([90, 9]) | {"input_ids": [MASK] * 99}], {}, "Row 1 .* mask id 99, at position 90.*add_tokens"),
        ([TEXT], {"mode": "block"}, "no block_idx. Set block_size"),
        ([IN_PAIRS], BLOCK, "stored blocks of 2 tokens. Leave block_size out"),
        ([IN_PAIRS], BLOCK | {"block_size": 1}, "stored blocks of 2 tokens"),
        ([IN_PAIRS], {"mode": "block", "sections": "invoice"}, "no block_section.*schema"),
        ([SCAFFOLDED], {"mode": "block", "sections": {"a": {}}}, "section 'b'.*add the section"),
        ([SCAFFOLDED | {"block_section": ["a"]}] * 2, {"mode": "block", "sections": {"a": {}}}, "Row 0 .* more blocks"),
        ([IN_PAIRS | {"block_idx": [0]}], {}, "block_idx and input_ids of different lengths"),
        ([TEXT, IN_PAIRS], {}, "Row 0 of the batch lacks block_idx"),
        ([{"input_ids": [1, None]}], {}, "list of numbers"),
        ([{"input_ids": []}], {}, "Every row of the batch is empty"),
        ([], {}, "one or more rows"),
        (TEXT, {}, "list of one or more rows"),
    ],
)  # fmt: skip
def test_rows_that_contradict_the_settings_are_refused(rows, options, message):
    with pytest.raises(TokpackError, match=message):
        collate(rows, **options)


def test_an_empty_row_among_others_is_padding():
    batch = collate([chat_row(), chat_row([0, 2]), chat_row()], t_range=(1, 1), **BLOCK)
    assert batch["input_ids"].tolist() == [[0] * 4, [MASK, MASK, 1, 2], [0] * 4]


def test_rows_that_may_have_lost_their_boundaries_are_warned_about(caplog):
    from tokpack.training.diffusion.collator import _warn_once

    _warn_once.cache_clear()
    collate([{"input_ids": [1, 2], "attention_mask": [1, 1]}])
    assert not caplog.records
    assert blocks_of({"input_ids": [1, 2]}) == blocks_of({"input_ids": [3, 4]}) == [[0, 1]]
    assert caplog.text.count("remove_unused_columns=False") == 1


def test_the_same_tokens_in_other_rows_get_other_noise():
    def levels(*rows):
        batch = collate([{"input_ids": ids, "seq_lengths": [len(ids)]} for ids in rows])
        return batch["t"][:, 0].tolist()

    assert levels([1, 2], [3]) != levels([1], [2, 3])

"""The collator in a DataLoader, under the docs' Trainer, and in the examples."""

import json
import re
import runpy

import datasets
import pytest
import transformers
from training_support import MASK, chat_row, logits_of, tiny_llama

import tokpack
from tokpack import DiffusionCollator

from support import ROOT

torch = pytest.importorskip("torch")

BLOCK = {"mode": "block", "block_size": 3}
ROWS = [chat_row([2, 9 + extra], [0, 8]) for extra in range(4)]


pytestmark = pytest.mark.usefixtures("one_thread")


def batches(rows, collate, workers):
    return list(torch.utils.data.DataLoader(rows, 2, collate_fn=collate, num_workers=workers))


def test_workers_draw_different_noise_for_the_same_rows():
    drawn = batches(ROWS[:1] * 8, DiffusionCollator(MASK, **BLOCK), workers=2)
    assert len({batch["t"].numpy().tobytes() for batch in drawn}) == 4


def test_seeded_batches_with_flex_masks_are_the_same_with_workers_and_without():
    collate = DiffusionCollator(MASK, seed=0, attention="flex", **BLOCK)
    for first, second in zip(batches(ROWS, collate, 0), batches(ROWS, collate, 2), strict=True):
        masks = [batch.pop("attention_mask").mask_mod.args for batch in (first, second)]
        torch.testing.assert_close((first, masks[0]), (second, masks[1]), atol=0, rtol=0)


def documented_trainer(model, rows, collate, **settings):
    pytest.importorskip("accelerate")
    names = {"tokpack": tokpack, "transformers": transformers}
    page = (ROOT / "docs/diffusion.md").read_text()
    for code in re.findall(r"^class .*?\n\n\n", page, re.DOTALL | re.MULTILINE):
        exec(code, names)
    arguments = transformers.TrainingArguments(
        "run", remove_unused_columns=False, use_cpu=True, report_to=[], **settings
    )
    rows, callbacks = datasets.Dataset.from_list(rows), [names["NewNoise"]()]
    names["collate"] = collate
    return names["DiffusionTrainer"](model, arguments, collate, rows, rows, callbacks=callbacks)


def test_a_resumed_trainer_gets_the_same_noise_and_ends_with_the_same_weights():
    def run(checkpoint=None):
        model, seen = tiny_llama(), []
        model.register_forward_pre_hook(
            lambda _, args, kwargs: seen.append(str(kwargs["input_ids"].tolist())), with_kwargs=True
        )
        settings = {"num_train_epochs": 3, "per_device_train_batch_size": 1, "save_steps": 5}
        collate = DiffusionCollator(MASK, seed=0, **BLOCK)
        documented_trainer(model, ROWS, collate, **settings).train(checkpoint)
        return seen, model.lm_head.weight

    (whole, weights), (resumed, resumed_weights) = run(), run("run/checkpoint-5")
    assert len(set(whole)) == 12 and resumed == whole[5:]
    assert torch.equal(weights, resumed_weights)
    assert not torch.equal(weights, tiny_llama().lm_head.weight)


def test_the_trainer_reports_the_diffusion_loss_also_when_it_accumulates_gradients():
    model, collate = tiny_llama(), DiffusionCollator(MASK, seed=0, **BLOCK)
    alone = [collate([row]) for row in ROWS]
    mean = sum(tokpack.diffusion_loss(logits_of(model, b), b).item() for b in alone) / len(ROWS)
    sizes = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}
    trainer = documented_trainer(
        model,
        ROWS,
        collate,
        max_steps=1,
        gradient_accumulation_steps=4,
        save_strategy="no",
        **sizes,
    )
    assert trainer.evaluate()["eval_loss"] == pytest.approx(mean, rel=1e-5)
    assert trainer.train().training_loss == pytest.approx(mean, rel=1e-5)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_trainer_that_removes_the_documents_edges_is_refused(workers):
    settings = {"max_steps": 1, "save_strategy": "no", "dataloader_num_workers": workers}
    trainer = documented_trainer(tiny_llama(), ROWS, DiffusionCollator(MASK), **settings)
    trainer.args.remove_unused_columns = True  # As it is by default.
    with pytest.raises(tokpack.TokpackError, match="Trainer has removed 'seq_lengths'"):
        trainer.train()
    trainer.train_dataset = trainer.train_dataset.remove_columns("seq_lengths")
    assert trainer.train().global_step == 1


def test_the_masked_diffusion_example_lowers_its_bound(capsys):
    runpy.run_path(str(ROOT / "examples/masked_diffusion.py"))["main"](steps=40)
    uniform, unigram, bound = map(float, re.findall(r": ([\d.]+)$", capsys.readouterr().out, re.M))
    # So soon, a bound far under the entropy would mean that the answers leak.
    assert unigram - 0.5 < bound < uniform - 1


def test_the_model_of_the_stopping_example_ends_its_answers_on_a_fixed_canvas():
    example = runpy.run_path(str(ROOT / "examples/learning_to_stop.py"))
    rows, vocab_size, mask_id = example["load_rows"]()
    collate = DiffusionCollator(mask_id, eos_fill=example["CANVAS"], seed=0)
    model = example["train"](rows, vocab_size, collate, steps=200, seed=0)
    # A model that always gave one length would get 4 right.
    assert sum(example["is_right"](model, row, mask_id) for row in rows) > 8


def test_the_block_diffusion_example_fills_its_template_into_json(capsys):
    runpy.run_path(str(ROOT / "examples/block_diffusion.py"))["main"](steps=120)
    answers = [json.loads(text) for text in re.findall(r"\{.*\}", capsys.readouterr().out)]
    kinds = [{key: type(value) for key, value in answer.items()} for answer in answers]
    assert kinds == [{"item": str, "count": int, "paid": bool}] * 10

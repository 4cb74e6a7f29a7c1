"""One rank of a job. It trains in every set-up, and writes what its model saw, or the error."""

import gc
import json
import logging
import os
from pathlib import Path

import accelerate
import datasets
import lightning
import torch
import transformers
import trl
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from training_support import tiny_llama

import tokpack

from support import ROOT, numbers_tokenizer

RANK, RANKS = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
EPOCH = -(-21 // (2 * RANKS))  # Its steps.
STOPS = [2, EPOCH, EPOCH + 2]  # In the first epoch, at its last batch, and in the second.
TOKENIZER = numbers_tokenizer()


def documented(corpus, arguments):
    """The rows that the manual's own lines make."""
    section = (ROOT / "docs/training.md").read_text().partition("## Several ranks")[2]
    lines = section.split("```python\n")[2].partition("```")[0]
    assert len(lines.splitlines()) <= 3
    names = {"datasets": datasets, "args": arguments}
    exec(lines.replace('"rows"', repr(corpus)), names)
    return names["rows"]


def documents_in(batch):
    """The first id of each document that has a label. It is the document's number."""
    ids, positions, labels = (
        batch[key].flatten() for key in ("input_ids", "position_ids", "labels")
    )
    starts = (positions == 0).nonzero().flatten().tolist()
    ends = [*starts[1:], len(ids)]
    return [
        int(ids[a]) for a, b in zip(starts, ends, strict=True) if (labels[a + 1 : b] >= 0).any()
    ]


def train(kind, rows, flatten=False, resume=None, adjust=None, **settings):
    """Each step's documents. `rows` makes the dataset from the trainer's arguments."""
    settings = {
        "output_dir": "run",
        "per_device_train_batch_size": 2,
        "use_cpu": True,
        "ddp_backend": "gloo" if RANKS > 1 else None,
        "ddp_find_unused_parameters": False,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": [],
    } | settings
    model, steps = tiny_llama(), []
    if kind == "TRL":
        arguments = trl.SFTConfig(padding_free=True, max_length=None, bf16=False, **settings)
        trainer = trl.SFTTrainer(
            model, arguments, train_dataset=rows(arguments), processing_class=TOKENIZER
        )
    else:
        arguments = transformers.TrainingArguments(remove_unused_columns=False, **settings)
        collator = tokpack.Collator(flatten=flatten)
        trainer = transformers.Trainer(model, arguments, collator, rows(arguments))
    step = trainer.training_step

    def watched(model, batch, *others):
        steps.append(documents_in(batch))
        starts = (batch["position_ids"].flatten() == 0).nonzero().flatten().tolist()
        if kind == "Trainer" and len(steps[-1]) > len(batch["input_ids"]):
            assert batch["cu_seq_lens_q"][:-1].tolist() == starts and not batch["use_cache"]
        loss = step(model, batch, *others)
        assert loss.isfinite()
        return loss

    trainer.training_step = watched
    if adjust:
        adjust(trainer)
    trainer.train(resume)
    return steps


def wait_for_all():
    if RANKS > 1:
        torch.distributed.barrier()


def train_and_resume(kind, corpus, stops=STOPS[-1:], **settings):
    run = "-".join([kind, corpus, *settings])
    settings |= {"rows": lambda arguments: documented(corpus, arguments), "num_train_epochs": 2}
    whole = train(kind, output_dir=run, save_strategy="steps", save_steps=1, **settings)
    wait_for_all()
    resumed = [[stop, train(kind, resume=f"{run}/checkpoint-{stop}", **settings)] for stop in stops]
    return {"whole": whole, "resumed": resumed}


def loader(**ranks):
    return tokpack.Loader("chats", batch_size=2, drop_last=False, **ranks)


OWN_SHARE = {"rank": RANK, "world_size": RANKS}


def following_remedies(run, *remedies):
    """Run as a tutorial would have it. After each error, run again with the next remedy."""
    settings, errors = {}, []
    for remedy in remedies:
        try:
            run(**settings)
        except tokpack.TokpackError as error:
            errors.append(str(error))
        settings |= remedy
    return run(**settings) | {"errors": errors}


def own_loop(**ranks):
    def run(checkpoint=None):
        model, batches, steps, saved = tiny_llama(), loader(**ranks), [], []
        model = torch.nn.parallel.DistributedDataParallel(model) if RANKS > 1 else model
        optimizer = torch.optim.SGD(model.parameters())
        if checkpoint:
            batches.load_state_dict(checkpoint["loader"])
        for epoch in range(checkpoint["epoch"] if checkpoint else 0, 2):
            for batch in batches:
                model(**{k: v.to("cpu") for k, v in batch.items()}).loss.backward()
                optimizer.step()
                steps.append(documents_in(batch))
                saved.append((len(steps), {"epoch": epoch, "loader": batches.state_dict()}))
            saved.append((len(steps), {"epoch": epoch + 1, "loader": batches.state_dict()}))
        return steps, saved

    whole, saved = run()
    return {"whole": whole, "resumed": [[n, run(state)[0]] for n, state in saved if n in STOPS]}


def with_accelerate(registers=False, **ranks):
    def run(stop=0):
        accelerator, model, steps = accelerate.Accelerator(cpu=True), tiny_llama(), []
        optimizer = torch.optim.SGD(model.parameters())
        model, optimizer, batches = accelerator.prepare(model, optimizer, loader(**ranks))
        if registers:
            accelerator.register_for_checkpointing(batches)
        first_epoch, skipped = divmod(stop - 1, len(batches)) if stop else (0, -1)
        if stop:
            accelerator.load_state(f"accelerate-{registers}/{stop}")
        for epoch in range(first_epoch, 2):
            is_skipping = stop and epoch == first_epoch and not registers
            active = (
                accelerator.skip_first_batches(batches, skipped + 1) if is_skipping else batches
            )
            for batch in active:
                accelerator.backward(model(**batch.to(accelerator.device)).loss)
                optimizer.step()
                steps.append(documents_in(batch))
                if not stop and len(steps) in STOPS:
                    accelerator.save_state(f"accelerate-{registers}/{len(steps)}")
        wait_for_all()
        return steps

    return {"whole": run(), "resumed": [[stop, run(stop)] for stop in STOPS]}


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.steps = tiny_llama(), []

    def training_step(self, batch):
        self.steps.append(documents_in(batch))
        return self.model(**batch).loss

    def val_dataloader(self):
        return loader(world_size=1)

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class ModuleWithRanks(Module):
    def train_dataloader(self):
        return loader(rank=self.global_rank, world_size=self.trainer.world_size)


def with_lightning(gives_ranks=False):
    def run(checkpoint=None, **limit):
        folder = f"lightning-{'-'.join(limit)}"
        every = {"dirpath": folder, "save_top_k": -1}
        savers = [
            ModelCheckpoint(filename="{step}", every_n_train_steps=1, **every),
            ModelCheckpoint(filename="{epoch}", **every),
        ]
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=RANKS,
            callbacks=[] if checkpoint else savers,
            enable_checkpointing=not checkpoint,
            limit_val_batches=int("max_steps" in limit),
            **dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False),
            **limit,
        )
        module = ModuleWithRanks() if gives_ranks else Module()
        path = checkpoint and f"{folder}/{checkpoint}.ckpt"
        trainer.fit(module, None if gives_ranks else loader(), ckpt_path=path)
        return module.steps

    checkpoints = [*((stop, f"step={stop}") for stop in STOPS), (EPOCH, "epoch=0")]
    wholes, resumed = [], []
    for limit in ({"max_epochs": 2}, {"max_steps": 2 * EPOCH}):
        wholes.append(run(**limit))
        resumed += [[stop, run(name, **limit)] for stop, name in checkpoints]
    assert wholes[0] == wholes[1]
    return {"whole": wholes[0], "resumed": resumed}


def train_on(kind, rows, flatten=False, workers=0, **division):
    settings = {"accelerator_config": division, "dataloader_num_workers": workers}
    settings["per_device_train_batch_size"] = 4 if division.get("split_batches") else 2
    return train(kind, lambda _: rows, flatten, max_steps=6, **settings)


def share(corpus="texts"):
    return tokpack.stream(corpus, rank=RANK, world_size=2)


def batches_of(rows):
    return DataLoader(rows, batch_size=2, collate_fn=tokpack.Collator())


def loop(batches, prepare=False):
    accelerator = accelerate.Accelerator(cpu=True)
    return [documents_in(batch) for batch in (accelerator.prepare(batches) if prepare else batches)]


def train_through(batches, **settings):
    def adjust(trainer):
        trainer.get_train_dataloader = lambda: batches

    return train("Trainer", lambda _: None, adjust=adjust, num_train_epochs=1, **settings)


class Wrapped(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from loader(**OWN_SHARE)


def beside_prepared_batches():
    others = accelerate.Accelerator(cpu=True).prepare(DataLoader(range(100)))
    return [documents_in(batch) for _, batch in zip(others, loader(**OWN_SHARE), strict=False)]


def if_several(remedy):
    return [remedy] * (RANKS > 1)


FRAMEWORKS = {
    "own loop": lambda: following_remedies(own_loop, *if_several(OWN_SHARE)),
    "Trainer": lambda: train_and_resume("Trainer", "chats", STOPS),
    "TRL": lambda: train_and_resume("TRL", "chats", STOPS),
    "accelerate": lambda: following_remedies(
        with_accelerate, *if_several(OWN_SHARE), {"registers": True}
    ),
    "Lightning": lambda: following_remedies(with_lightning, *if_several({"gives_ranks": True})),
}
ONE_RANK = {
    "whole, flattened": lambda: train_on("Trainer", tokpack.stream("texts"), flatten=True),
    "whole, packed": lambda: train_on("Trainer", tokpack.stream("packed")),
}
TWO_RANKS = {
    "Trainer, text": lambda: train_and_resume("Trainer", "texts"),
    "Trainer, chats, flattened": lambda: train_and_resume("Trainer", "chats", flatten=True),
    "TRL, text": lambda: train_and_resume("TRL", "texts"),
    "share": lambda: train_on("Trainer", share()),
    "share, not dispatched": lambda: train_on("Trainer", share(), dispatch_batches=False),
    "share, split": lambda: train_on(
        "Trainer", share(), dispatch_batches=False, split_batches=True
    ),
    "share, mapped, with workers": lambda: train_on("Trainer", share().map(dict), workers=1),
    "share, TRL": lambda: train_on("TRL", share("chats")),
    "share, interleaved, TRL": lambda: train_on(
        "TRL", datasets.interleave_datasets([share(), share()])
    ),
    "share, prepared": lambda: loop(batches_of(share()), prepare=True),
    "share, own loop": lambda: loop(batches_of(share())),
    "whole": lambda: train_on("Trainer", tokpack.stream("texts")),
    "whole, packed": lambda: train_on("Trainer", tokpack.stream("packed"), workers=1),
    "whole, shuffled": lambda: train_on("Trainer", tokpack.stream("texts").shuffle(seed=0)),
    "whole, interleaved": lambda: train_on(
        "Trainer", datasets.interleave_datasets([tokpack.stream("texts") for _ in "ab"])
    ),
    "whole, own loop": lambda: loop(batches_of(tokpack.stream("texts"))),
    "whole, chats, split": lambda: train_on("TRL", tokpack.stream("chats"), split_batches=True),
    "whole, chats": lambda: train_on("Trainer", tokpack.stream("chats")),
    "whole, flattened": lambda: train_on("Trainer", tokpack.stream("texts"), flatten=True),
    "whole, not dispatched": lambda: train_on(
        "Trainer", tokpack.stream("texts"), dispatch_batches=False
    ),
    "whole, TRL": lambda: train_on("TRL", tokpack.stream("chats")),
    "Loader as dataset": lambda: train_on("Trainer", loader(**OWN_SHARE)),
    "Loader as dataset, TRL": lambda: train_on("TRL", loader(**OWN_SHARE)),
    "Loader in a dataset": lambda: train_on("Trainer", Wrapped(), dispatch_batches=False),
    "Loader beside prepared batches": beside_prepared_batches,
    "Loader as dataloader": lambda: train_through(loader(**OWN_SHARE)),
    "Loader as dataloader, resumed": lambda: train_through(
        loader(**OWN_SHARE), resume="Trainer-chats/checkpoint-2"
    ),
}


def outcome(set_up):
    try:
        return set_up()
    except (tokpack.TokpackError, TypeError) as error:
        return f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    gc.freeze()  # Each `Trainer` collects garbage, and would look through all that is imported.
    logging.getLogger("tokpack").addHandler(logging.FileHandler(f"{RANK}.log"))
    if RANKS > 1:
        store = torch.distributed.FileStore("store", RANKS)
        torch.distributed.init_process_group("gloo", store=store, rank=RANK, world_size=RANKS)
    set_ups = FRAMEWORKS | (TWO_RANKS if RANKS > 1 else ONE_RANK)
    outcomes = {name: outcome(set_up) for name, set_up in set_ups.items()}
    Path(f"{RANK}.json").write_text(json.dumps(outcomes))

"""One of two ranks. It trains in every set-up, and writes what its model saw, or the error."""

import gc
import json
import logging
import os
from pathlib import Path

import accelerate
import datasets
import torch
import transformers
import trl
from torch.utils.data import DataLoader
from training_support import tiny_llama

import tokpack

from support import ROOT, numbers_tokenizer

RANK = int(os.environ["RANK"])
STOP = 8  # In the second epoch.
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
        "ddp_backend": "gloo",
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
        loss = step(model, batch, *others)
        assert loss.isfinite()
        return loss

    trainer.training_step = watched
    if adjust:
        adjust(trainer)
    trainer.train(resume)
    return steps


def train_and_resume(kind, corpus, **settings):
    run = "-".join([kind, corpus, *settings])
    settings |= {"rows": lambda arguments: documented(corpus, arguments), "num_train_epochs": 2}
    whole = train(kind, output_dir=run, save_strategy="steps", save_steps=STOP, **settings)
    torch.distributed.barrier()
    return {"whole": whole, "resumed": train(kind, resume=f"{run}/checkpoint-{STOP}", **settings)}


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


def loader(rank=RANK, world_size=2):
    return tokpack.Loader("chats", batch_size=2, rank=rank, world_size=world_size, drop_last=False)


def train_through(batches, **settings):
    def adjust(trainer):
        trainer.get_train_dataloader = lambda: batches

    return train("Trainer", lambda _: None, adjust=adjust, num_train_epochs=1, **settings)


class Wrapped(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from loader()


SET_UPS = {
    "Trainer, text": lambda: train_and_resume("Trainer", "texts"),
    "Trainer, chats": lambda: train_and_resume("Trainer", "chats"),
    "Trainer, chats, flattened": lambda: train_and_resume("Trainer", "chats", flatten=True),
    "TRL, text": lambda: train_and_resume("TRL", "texts"),
    "TRL, chats": lambda: train_and_resume("TRL", "chats"),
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
    "whole, chats, split": lambda: train_on("TRL", tokpack.stream("chats"), split_batches=True),
    "whole, chats": lambda: train_on("Trainer", tokpack.stream("chats")),
    "whole, flattened": lambda: train_on("Trainer", tokpack.stream("texts"), flatten=True),
    "whole, not dispatched": lambda: train_on(
        "Trainer", tokpack.stream("texts"), dispatch_batches=False
    ),
    "whole, TRL": lambda: train_on("TRL", tokpack.stream("chats")),
    "Loader as dataset": lambda: train_on("Trainer", loader()),
    "Loader as dataset, TRL": lambda: train_on("TRL", loader()),
    "Loader in a dataset": lambda: train_on("Trainer", Wrapped(), dispatch_batches=False),
    "Loader as dataloader": lambda: train_through(loader()),
    "Loader as dataloader, whole": lambda: train_through(loader(0, 1)),
    "Loader as dataloader, resumed": lambda: train_through(
        loader(), resume=f"Trainer-chats/checkpoint-{STOP}"
    ),
    "Loader, prepared": lambda: loop(loader(), prepare=True),
    "Loader, prepared, whole": lambda: loop(loader(0, 1), prepare=True),
}


def outcome(set_up):
    try:
        return set_up()
    except tokpack.TokpackError as error:
        return str(error)


if __name__ == "__main__":
    gc.freeze()  # Each `Trainer` collects garbage, and would look through all that is imported.
    logging.getLogger("tokpack").addHandler(logging.FileHandler(f"{RANK}.log"))
    store = torch.distributed.FileStore("store", 2)
    torch.distributed.init_process_group("gloo", store=store, rank=RANK, world_size=2)
    outcomes = {name: outcome(set_up) for name, set_up in SET_UPS.items()}
    Path(f"{RANK}.json").write_text(json.dumps(outcomes))
    torch.distributed.destroy_process_group()

"""Pass `ForTrainer`'s rows through each trainer's own code, with the settings in docs/trainers.md.

    python scripts/check_trainers.py axolotl|llamafactory|nemo

It packs this manual's paragraphs as text and as chats. A tiny Llama's loss on each trainer's
batches must be that of the documents taken one at a time. As a control, it must be another with
the one mistake that is easiest to make. The exit status is 1 if either fails.

The trainers need different versions of transformers, so run it for each one in an environment that
has that trainer and tokpack. It needs no GPU.
"""

import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers

import tokpack
from tokpack.processors import ForTrainer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQ_LEN, BATCH_SIZE = 128, 2
# Each takes a folder, a model and whether to make the mistake, and gives the sum of the losses.
Loss = Callable[[Path, Any, bool], float]


def axolotl(folder: Path, model: Any, mistaken: bool) -> float:
    """Its loading, trainer and collator. The mistake is an all-ones `attention_mask`."""
    os.environ["AXOLOTL_DO_NOT_TRACK"] = "1"
    from axolotl.core.trainers.base import AxolotlTrainer
    from axolotl.core.training_args import AxolotlTrainingArguments
    from axolotl.utils.collators import DataCollatorForSeq2Seq
    from axolotl.utils.data.sft import _load_raw_datasets
    from axolotl.utils.dict import DictDefault

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    config = DictDefault(skip_prepare_dataset=True, sequence_len=SEQ_LEN, seed=0)
    rows, _ = _load_raw_datasets(config, [DictDefault(path=str(folder))], tokenizer, "train")
    if mistaken:
        rows = rows.map(lambda row: {"attention_mask": [1] * len(row["input_ids"])})
    arguments = AxolotlTrainingArguments(
        output_dir=str(folder.parent / "run"),
        per_device_train_batch_size=BATCH_SIZE,
        remove_unused_columns=True,
        sample_packing=False,
        include_tkps=False,
        use_cpu=True,
        report_to=[],
    )
    collator = DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=64)
    trainer = AxolotlTrainer(model, arguments, train_dataset=rows, data_collator=collator)
    return sum(
        float(trainer.compute_loss(model, batch)) * _predicted(batch["labels"])
        for batch in trainer.get_train_dataloader()
    )


def llamafactory(folder: Path, model: Any, mistaken: bool) -> float:
    """Its loading and collator. The mistake is to leave out `neat_packing`."""
    from llamafactory.data import (
        SFTDataCollatorWith4DAttentionMask,
        get_dataset,
        get_template_and_fix_tokenizer,
    )
    from llamafactory.hparams import DataArguments

    saved = f"{folder}-tokenized"
    columns = ["input_ids", "labels", "position_ids", "attention_mask"]
    datasets.load_dataset(str(folder)).select_columns(columns).save_to_disk(saved)
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    data = DataArguments(template="empty", tokenized_path=saved, neat_packing=not mistaken)
    template = get_template_and_fix_tokenizer(tokenizer, data)
    rows = get_dataset(template, None, data, None, "sft", tokenizer)["train_dataset"]
    collator = SFTDataCollatorWith4DAttentionMask(
        tokenizer=tokenizer,
        template=template,
        model=model,
        pad_to_multiple_of=8,
        block_diag_attn=data.neat_packing,
        neat_packing=data.neat_packing,
        attn_implementation="sdpa",
    )
    return sum(
        float(model(**batch).loss) * _predicted(batch["labels"])
        for batch in _batches(rows, collator)
    )


def nemo(folder: Path, model: Any, mistaken: bool) -> float:
    """Its loading, collator and loss. The mistake is to leave the model's cache on."""
    from nemo_automodel.components.datasets.loader import make_dataset_config
    from nemo_automodel.components.datasets.utils import packed_sequence_thd_collater
    from nemo_automodel.components.loss.masked_ce import MaskedCrossEntropy

    source = {"path": str(folder), "split": "train"}
    rows = make_dataset_config("datasets.load_dataset", source).build()
    total = 0.0
    for batch in _batches(rows, packed_sequence_thd_collater):
        labels = batch.pop("labels")
        total += float(MaskedCrossEntropy()(model(**batch, use_cache=mistaken).logits, labels))
    return total


TRAINERS: dict[str, tuple[str, Loss]] = {
    "axolotl": ("axolotl", axolotl),
    "llamafactory": ("llamafactory", llamafactory),
    "nemo": ("nemo-automodel", nemo),
}


def _batches(rows: Any, collate: Callable[..., Any]) -> Iterable[Any]:
    return torch.utils.data.DataLoader(rows, BATCH_SIZE, collate_fn=collate)


def _predicted(labels: torch.Tensor) -> int:
    return int((labels[:, 1:] != -100).sum())


def one_at_a_time(rows: Iterable[Any], model: Any) -> float:
    total = 0.0
    for row in rows:
        for start, stop in pairwise([0, *accumulate(row["seq_lengths"])]):
            ids = torch.tensor(row["input_ids"][start:stop])
            targets = torch.tensor(row.get("labels", row["input_ids"])[start:stop])
            logits = model(ids[None]).logits[0]
            total += float(
                torch.nn.functional.cross_entropy(logits[:-1], targets[1:], reduction="sum")
            )
    return total


def builds(name: str) -> Iterator[tuple[str, str, datasets.Dataset, dict[str, Any]]]:
    manual = (Path(__file__).parent.parent / "docs/architecture.md").read_text()
    texts = [text[:200] for text in manual.split("\n\n")[:14]]
    turns = [
        [{"role": "user", "content": text[:20]}, {"role": "assistant", "content": text[20:60]}]
        for text in texts
        if len(text) > 60
    ]
    text = datasets.Dataset.from_dict({"text": texts})
    chats = datasets.Dataset.from_dict({"messages": turns})
    for short_rows in ["pad", "keep"] if name == "axolotl" else ["pad"]:
        for packing in ("concat", "best_fit"):
            options = {"packing": packing, "short_rows": short_rows}
            yield f"text, {packing}, {short_rows}", "packed_text", text, options
        yield f"chats, {short_rows}", "packed_chat", chats, {"short_rows": short_rows}


@torch.no_grad()
def main(names: list[str]) -> bool:
    datasets.disable_progress_bars()
    torch.manual_seed(0)
    # Large weights make a token's loss depend much on what it sees.
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.5,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    print(f"transformers {transformers.__version__}, torch {torch.__version__}")
    print("| Trainer | Rows | One at a time | Trainer's loss | With the mistake | Passes |")
    passes = []
    for name in names:
        package, loss = TRAINERS[name]
        for label, builder, source, options in builds(name):
            with tempfile.TemporaryDirectory() as temporary:
                plain, made = Path(temporary, "plain"), Path(temporary, "made")
                options |= {"dataset": source, "tokenizer": TOKENIZER, "seq_len": SEQ_LEN}
                tokpack.build(builder, out=plain, **options)
                tokpack.build(builder, out=made, processors=[ForTrainer(name)], **options)
                wanted = one_at_a_time(datasets.load_dataset(str(plain), split="train"), model)
                losses = [loss(made, model, mistaken) for mistaken in (False, True)]
            passes.append([math.isclose(x, wanted, rel_tol=1e-5) for x in losses] == [True, False])
            figures = " | ".join(f"{x:.2f}" for x in [wanted, *losses])
            print(f"| {name} {version(package)} | {label} | {figures} | {passes[-1]} |", flush=True)
    return all(passes)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or list(TRAINERS)))

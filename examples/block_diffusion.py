"""Train a tiny Llama by block diffusion on scaffolded JSON answers, then fill a template. It needs torch.

Usage: python examples/block_diffusion.py [STEPS]
"""

import itertools
import json
import random
import sys

import datasets
import torch
import transformers
from torch.utils.data import DataLoader

import tokpack
from tokpack.processors import ReduceVocab, Scaffold

TOKENIZER = {
    "tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "add_tokens": ["|<MASK>|", "<|NULL|>"],
}
SCHEMA = {
    "mask_token": "|<MASK>|",
    "fill_token": "<|NULL|>",
    "sections": {
        "item": {"kind": "short", "slots": 4},
        "count": {"kind": "number", "slots": 3, "loss_weight": 2, "noise": [2, 1]},
        "paid": {"kind": "boolean", "slots": 1},
    },
}
SETTINGS = {"schema": SCHEMA, "block_size": 4, **TOKENIZER}
ITEMS = ["green tea", "black coffee", "orange juice", "milk", "hot chocolate", "water"]
HELD_OUT = 10


def order(item, count, paid):
    answer = json.dumps({"item": item, "count": count, "paid": paid})
    turns = {
        "system": "Take the order.",
        "user": f"{count} of {item}, {'paid' if paid else 'owing'}.",
        "assistant": answer,
    }
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


def train(model, rows, collate, steps):
    loader = DataLoader(rows, batch_size=8, shuffle=True, collate_fn=collate)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 20, steps)
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    for batch in itertools.islice(epochs, steps):
        inputs = {key: batch[key] for key in ("input_ids", "position_ids", "attention_mask")}
        tokpack.diffusion_loss(model(**inputs, use_cache=False).logits, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


@torch.no_grad()
def fill(model, prompt, template, blocks, mask_id):
    """Unmask the template a block at a time, the surest token of the block first."""
    ids = torch.tensor(prompt + template)
    blocks = torch.tensor([-1] * len(prompt) + blocks)
    # As in training, a token sees its own block and the finished ones before it.
    sees = (blocks[:, None] >= blocks)[None, None]
    for _ in range(template.count(mask_id)):
        logits = model(ids[None], attention_mask=sees, use_cache=False).logits[0]
        logits[:, mask_id] = -torch.inf
        sureness, guesses = logits.softmax(-1).max(-1)
        is_masked = ids == mask_id
        place = (sureness * (is_masked & (blocks == blocks[is_masked].min()))).argmax()
        ids[place] = guesses[place]
    return ids[len(prompt) :]


def main(steps=1200):
    orders = [order(*values) for values in itertools.product(ITEMS, range(1, 10), [True, False])]
    random.Random(0).shuffle(orders)
    records = datasets.Dataset.from_list(orders)
    rows = tokpack.load_dataset(
        "packed_chat", dataset=records, packing="none", split="train", **SETTINGS
    )
    scaffold = Scaffold(**SETTINGS)
    template = scaffold.template()

    # A head for all of the tokenizer's ids would take most of the time, so keep those in use.
    used = {token for row in rows for token in row["input_ids"]}
    vocab = tokpack.VocabMap(sorted(used | set(template["tokens"])))
    rows = rows.map(ReduceVocab(vocab), batched=True).to_list()
    blank = vocab.ids.searchsorted(template["tokens"]).tolist()
    mask_id = tokpack.token_id(SCHEMA["mask_token"], vocab=vocab, **TOKENIZER)

    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(vocab),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    model = transformers.LlamaForCausalLM(config)
    collate = tokpack.DiffusionCollator(mask_id, "block", sections=scaffold, seed=0)
    tokpack.check_model(model, collate)
    train(model, rows[HELD_OUT:], collate, steps)

    right = 0
    for record, row in zip(orders[:HELD_OUT], rows, strict=False):
        prompt = row["input_ids"][: row["block_idx"].index(0)]
        filled = fill(model, prompt, blank, template["block_idx"], mask_id)
        answer = json.dumps(scaffold.decode(vocab.restore(filled)))
        _, question, expected = (turn["content"] for turn in record["messages"])
        right += answer == expected
        print(f"{question:28} {answer}")
    print(f"{right} of {HELD_OUT} unseen orders are right.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

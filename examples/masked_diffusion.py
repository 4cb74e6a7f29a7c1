"""Train a tiny masked diffusion model (MDLM) on `openwebtext` rows of the Python manual. It needs torch.

Usage: python examples/masked_diffusion.py [STEPS]
"""

import itertools
import math
import random
import sys
from pydoc_data.topics import topics

import datasets
import numpy as np
import torch
import transformers
from torch.utils.data import DataLoader

import tokpack
from tokpack.processors import ReduceVocab

TOKENIZER = {"tokenizer": "openai-community/gpt2", "add_tokens": ["<mask>"]}


def load_rows():
    """The splits, the size of their vocabulary and the mask's id."""
    # The manual repeats itself, and a paragraph in both splits would flatter the model.
    paragraphs = sorted(
        {" ".join(p.split()) for text in topics.values() for p in text.split("\n\n")}
    )
    random.Random(0).shuffle(paragraphs)
    texts = datasets.Dataset.from_dict({"text": paragraphs})
    options = {"seq_len": 32, "validation_docs": 150, "special_tokens": "text"}
    splits = tokpack.load_dataset("openwebtext", dataset=texts, **options, **TOKENIZER)
    # A head for all of GPT-2's ids would take most of the time, so keep those that the text uses.
    used = {token for rows in splits.values() for row in rows for token in row["input_ids"]}
    vocab = tokpack.VocabMap(sorted(used | {tokpack.token_id("<mask>", **TOKENIZER)}))
    mask_id = tokpack.token_id("<mask>", vocab=vocab, **TOKENIZER)
    return splits.map(ReduceVocab(vocab), batched=True), len(vocab), mask_id


def loss_of(model, batch):
    inputs = {key: batch[key] for key in ("input_ids", "position_ids", "attention_mask")}
    return tokpack.diffusion_loss(model(**inputs, use_cache=False).logits, batch)


def train(model, rows, mask_id, steps):
    collate = tokpack.DiffusionCollator(mask_id, seed=0)
    tokpack.check_model(model, collate)
    loader = DataLoader(rows, batch_size=8, shuffle=True, collate_fn=collate, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, weight_decay=0.1, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 20, steps)
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    for batch in itertools.islice(epochs, steps):
        loss_of(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


@torch.no_grad()
def bound(model, rows, mask_id, draws):
    """The mean over several draws of noise, with the validation rows as one batch."""
    collators = (tokpack.DiffusionCollator(mask_id, seed=seed) for seed in range(draws))
    return np.mean([loss_of(model, collate(list(rows))).item() for collate in collators])


def unigram_entropy(rows):
    _, counts = np.unique(rows[:]["input_ids"], return_counts=True)
    return -(counts / counts.sum()) @ np.log(counts / counts.sum())


def main(steps=3000):
    splits, vocab_size, mask_id = load_rows()
    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=96,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config)  # The batch's mask makes it look both ways.
    train(model, splits["train"], mask_id, steps)

    result = bound(model, splits["validation"], mask_id, draws=1 + steps // 200)
    print(f"In nats a token, after {steps} steps on {len(splits['train'])} rows of 32 tokens:")
    print(f"ln V, for V = {vocab_size}: {math.log(vocab_size):.2f}")
    print(f"Unigram entropy of the training rows: {unigram_entropy(splits['train']):.2f}")
    print(f"Validation bound: {result:.2f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

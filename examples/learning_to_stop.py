"""Train tiny masked diffusion models with and without `eos_fill`, and sample on a fixed canvas.

It needs torch. Usage: python examples/learning_to_stop.py [STEPS]
"""

import itertools
import random
import sys

import datasets
import torch
import transformers

import tokpack
from tokpack.processors import ReduceVocab

TOKENIZER = {"tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct", "add_tokens": ["<mask>"]}
CANVAS, SEEDS = 8, (0, 1, 2)


def load_rows():
    """24 chats whose answers have one to six words, the size of their vocabulary and the mask's id."""
    chats = [
        [
            {"role": "system", "content": "Repeat."},
            {"role": "user", "content": f"{count} {word}"},
            {"role": "assistant", "content": " ".join([word] * count)},
        ]
        for word, count in itertools.product(["red", "one", "day", "water"], range(1, 7))
    ]
    records = datasets.Dataset.from_dict({"messages": chats})
    rows = tokpack.load_dataset(
        "packed_chat", dataset=records, packing="none", split="train", **TOKENIZER
    )
    # A head for all of the tokenizer's ids would take most of the time, so keep those in use.
    used = {token for row in rows for token in row["input_ids"]}
    vocab = tokpack.VocabMap(sorted(used | {tokpack.token_id("<mask>", **TOKENIZER)}))
    mask_id = tokpack.token_id("<mask>", vocab=vocab, **TOKENIZER)
    return rows.map(ReduceVocab(vocab), batched=True).to_list(), len(vocab), mask_id


def train(rows, vocab_size, collate, steps, seed):
    transformers.set_seed(seed)
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=vocab_size, num_attention_heads=4, **sizes)
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 20, steps)
    for _ in range(steps):
        batch = collate(random.sample(rows, 16))
        inputs = {key: batch[key] for key in ("input_ids", "position_ids", "attention_mask")}
        tokpack.diffusion_loss(model(**inputs, use_cache=False).logits, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


@torch.no_grad()
def is_right(model, row, mask_id):
    """Unmask a canvas after the prompt, the surest token first, and read it up to its end token."""
    answer = [label for label in row["labels"] if label != -100]
    start = row["labels"].index(answer[0])
    ids = torch.tensor(row["input_ids"][:start] + [mask_id] * CANVAS)
    sees_all = torch.ones(1, 1, len(ids), len(ids), dtype=torch.bool)
    for _ in range(CANVAS):
        logits = model(ids[None], attention_mask=sees_all, use_cache=False).logits[0]
        logits[:, mask_id] = -torch.inf
        sureness, guesses = logits.softmax(-1).max(-1)
        place = (sureness * (ids == mask_id)).argmax()
        ids[place] = guesses[place]
    return ids[start : start + len(answer)].tolist() == answer


def main(steps=600):
    rows, vocab_size, mask_id = load_rows()
    for eos_fill in (1, CANVAS):
        right = []
        for seed in SEEDS:
            collate = tokpack.DiffusionCollator(mask_id, eos_fill=eos_fill, seed=seed)
            model = train(rows, vocab_size, collate, steps, seed)
            right.append(sum(is_right(model, row, mask_id) for row in rows))
        print(
            f"eos_fill={eos_fill}: {', '.join(map(str, right))} of {len(rows)} answers are right."
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

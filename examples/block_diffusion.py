"""One block-diffusion training step of a tiny Llama on scaffolded invoices. It needs torch.

The model reads each row twice, noised and then clean. A noised block sees itself and the clean turns
before it, so one pass trains every block.

Usage: python examples/block_diffusion.py
"""

import json

import datasets
import torch
import transformers

import tokpack
from tokpack.processors import Scaffold

TOKENIZER = {
    "tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "add_tokens": ["|<MASK>|", "<|NULL|>"],
}
SCHEMA = {"schema": "invoice", "block_size": 8}


def invoice(count):
    answer = {
        "vendor": {"name": "Fjord Paper", "address": {"city": "Bergen", "country": "Norway"}},
        "lines": [{"item": "notebook", "quantity": count, "price": 2.5}],
        "total": count * 2.5,
        "paid": count % 2 == 0,
        "notes": "Deliver to the back door.",
    }
    prompt = f"Fjord Paper of Bergen sold {count} notebooks at 2.50."
    return {"prompt": prompt, "completion": json.dumps(answer)}


def add_noise(batch, block_sections, scaffold):
    """Draw a noise level for each block. Return the tokens to mask, and each token's loss weight."""
    levels, weights = torch.zeros(2, *batch["block_idx"].shape)
    for row, names in enumerate(block_sections):
        for block, name in enumerate(names):
            section = scaffold.sections[name]
            is_in_block = batch["block_idx"][row] == block
            levels[row, is_in_block] = torch.distributions.Beta(*section["noise"]).sample()
            weights[row, is_in_block] = section["loss_weight"]
    return (torch.rand(levels.shape) < levels) & ~batch["scaffold_mask"], weights


def attention_mask(batch):
    """Which tokens of [noised, clean] may look at which. Packed samples never see each other."""
    sample = (batch["position_ids"] == 0).cumsum(1)
    is_same_sample = sample[:, :, None] == sample[:, None, :]
    query, key = batch["turn_idx"][:, :, None], batch["turn_idx"][:, None, :]
    from_noised = torch.cat([query == key, query > key], dim=2)
    from_clean = torch.cat([torch.zeros_like(is_same_sample), query >= key], dim=2)
    return (torch.cat([from_noised, from_clean], dim=1) & is_same_sample.repeat(1, 2, 2))[:, None]


def diffusion_loss(model, batch, is_masked, weights, mask_id):
    clean = batch["input_ids"]
    states = model.model(
        input_ids=torch.cat([clean.masked_fill(is_masked, mask_id), clean], dim=1),
        position_ids=batch["position_ids"].repeat(1, 2),
        attention_mask=attention_mask(batch),
        use_cache=False,
    ).last_hidden_state
    logits = model.lm_head(states[:, : clean.shape[1]][is_masked])
    losses = torch.nn.functional.cross_entropy(logits, clean[is_masked], reduction="none")
    return (losses * weights[is_masked]).sum() / weights[is_masked].sum()


if __name__ == "__main__":
    records = datasets.Dataset.from_list([invoice(count) for count in range(1, 5)])
    rows = tokpack.load_dataset(
        "packed_chat", dataset=records, seq_len=640, split="train", **TOKENIZER, **SCHEMA
    )
    scaffold = Scaffold(**TOKENIZER, **SCHEMA)

    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=49152 + len(TOKENIZER["add_tokens"]),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    batch = tokpack.Collator()(list(rows))
    is_masked, weights = add_noise(batch, rows["block_section"], scaffold)
    before = diffusion_loss(model, batch, is_masked, weights, scaffold.mask_id)
    before.backward()
    optimizer.step()
    after = diffusion_loss(model, batch, is_masked, weights, scaffold.mask_id)
    print(f"Masked {is_masked.sum()} value tokens, and froze {batch['scaffold_mask'].sum()}.")
    print(f"Loss before the step: {before.item():.2f}\nLoss after it: {after.item():.2f}")

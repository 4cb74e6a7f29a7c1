"""Cut distilgpt2's head down to the tokens of a corpus, and generate with it. It needs torch.

Usage: python examples/slice_head.py
"""

from pydoc_data.topics import topics

import datasets
import torch
import transformers

import tokpack

MODEL = "distilbert/distilgpt2"


def sliced(head: torch.nn.Linear, vocab: tokpack.VocabMap) -> torch.nn.Linear:
    """A new head of the kept rows. The old one may share its weights with the input embeddings."""
    small = torch.nn.Linear(head.in_features, len(vocab), bias=head.bias is not None)
    small.load_state_dict({name: rows[vocab.ids] for name, rows in head.state_dict().items()})
    return small


if __name__ == "__main__":
    paragraphs = [paragraph for text in topics.values() for paragraph in text.split("\n\n")]
    texts = datasets.Dataset.from_dict({"text": paragraphs})
    vocab = tokpack.select_vocab(texts, size=2048, model=MODEL)
    print(f"{len(vocab)} ids cover {vocab.coverage['held_out_tokens']:.1%} of held-out tokens.")

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False)
    ids = tokenizer("A function definition is", return_tensors="pt").input_ids
    full_logits = model(ids).logits
    model.set_output_embeddings(sliced(model.get_output_embeddings(), vocab))
    difference = (model(ids).logits - full_logits[..., vocab.ids]).abs().max()
    print(f"Largest difference from the full model's logits: {difference:.6f}")

    for _ in range(12):
        # The head speaks in reduced ids, and the embeddings still listen for original ones.
        reduced = model(ids).logits[:, -1:].argmax(-1)
        ids = torch.cat([ids, vocab.restore(reduced)], dim=1)
    print(f"Generated: {tokenizer.decode(ids[0])!r}")

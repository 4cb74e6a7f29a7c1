"""Train a tiny Llama on packed rows, in which no document sees another. It needs accelerate.

Usage: python examples/train.py
"""

import tempfile
from pydoc_data.topics import topics

import datasets
import transformers

import tokpack

if __name__ == "__main__":
    paragraphs = [paragraph for text in topics.values() for paragraph in text.split("\n\n")]
    texts = datasets.Dataset.from_dict({"text": paragraphs})
    rows = tokpack.load_dataset(
        "packed_text", dataset=texts, seq_len=64, packing="best_fit", split="train"
    )

    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=50257,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    model = transformers.LlamaForCausalLM(config)
    tokpack.check_model(model)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            remove_unused_columns=False,  # The collator needs seq_lengths.
            max_steps=20,
            per_device_train_batch_size=4,
            learning_rate=2e-2,
            logging_steps=1,
            save_strategy="no",
        )
        trainer = transformers.Trainer(model, arguments, tokpack.Collator(), rows)
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    print(f"First loss: {losses[0]:.2f}\nLast loss: {losses[-1]:.2f}")

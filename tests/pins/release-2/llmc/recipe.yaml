# Build these rows again with: tokpack build recipe.yaml --out OUT
builder: packed_text
validation_docs: 9
unit_bytes: 6000
format: llmc
shard_tokens: 2000
tokenizer: ../../release-1/tokenizer
data_files:
  train:
  - ../../release-1/input/texts.jsonl
fingerprint: ec06a88a82e5b494

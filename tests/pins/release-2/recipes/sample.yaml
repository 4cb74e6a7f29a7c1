# Build these rows again with: tokpack build recipe.yaml --out OUT
builder: packed_text
unit_bytes: 6000
total_tokens: 2000
seed: 5
seq_len: 32
tokenizer: ../../release-1/tokenizer
data_files:
  train:
  - ../../release-1/input/texts.jsonl
fingerprint: 6226f8c2ecb4b0d2

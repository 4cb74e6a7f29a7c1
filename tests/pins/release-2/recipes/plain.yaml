# Build these rows again with: tokpack build recipe.yaml --out OUT
builder: packed_text
unit_bytes: 6000
seq_len: 32
tokenizer: ../../release-1/tokenizer
positions: true
blocks: 4
data_files:
  train:
  - ../../release-1/input/texts.jsonl
fingerprint: e3c26a9c14cd7e4e

# Build these rows again with: tokpack build recipe.yaml --out OUT
builder: packed_text
max_tokens: 90
seq_len: 32
tokenizer: ../../release-1/tokenizer
data_files:
  train:
  - ../../release-1/input/texts.jsonl
  - ../input/quoting.jsonl
decontaminate:
- ../input/questions.jsonl
fingerprint: 765db1892b3a9ffa

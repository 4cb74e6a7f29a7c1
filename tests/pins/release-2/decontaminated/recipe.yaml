# Build these rows again with: tokpack build recipe.yaml --out OUT
builder: packed_text
max_docs: 30
seq_len: 32
tokenizer: ../../release-1/tokenizer
data_files:
  train:
  - ../../release-1/input/texts.jsonl
decontaminate:
- ../../release-2/input/questions.jsonl
fingerprint: c56b36806df37009

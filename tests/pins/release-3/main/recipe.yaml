# Build these rows again with: tokpack build recipe.yaml --out OUT
builder: packed_text
unit_bytes: 6000
total_tokens: 2000
dedup: true
validation_fraction: 0.1
seq_len: 32
tokenizer: ../../release-1/tokenizer
mix:
  web:
    share: 70.0
    data_files:
      train:
      - ../../release-1/input/texts.jsonl
  notes:
    text_column: body
    share: 30.0
    data_files:
      train:
      - ../../release-2/input/notes.jsonl
fingerprint: 6f108fab24eabfb5

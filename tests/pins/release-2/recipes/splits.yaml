# Build these rows again with: tokpack build recipe.yaml --out OUT
builder: packed_text
unit_bytes: 6000
total_tokens: 3000
seq_len: 32
tokenizer: ../../release-1/tokenizer
mix:
  web:
    data_files:
      train:
      - ../../release-1/input/texts.jsonl
      test:
      - ../../release-1/input/texts.parquet
  notes:
    text_column: body
    data_files:
      train:
      - ../../release-2/input/notes.jsonl
      validation:
      - ../../release-2/input/notes.jsonl
fingerprint: 3179f0624d726b30

# Build these rows again with: tokpack build recipe.yaml --out OUT
builder: packed_text
unit_bytes: 6000
total_tokens: 7000
validation_fraction: 0.2
format: megatron
tokenizer: ../../release-1/tokenizer
mix:
  web:
    share: 0.4
    data_files:
      train:
      - ../../release-1/input/texts.jsonl
  notes:
    text_column: body
    share: 0.6
    max_repeats: 4.0
    data_files:
      train:
      - ../../release-2/input/notes.jsonl
fingerprint: e0736f88ab3f1fba

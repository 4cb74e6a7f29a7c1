# Build these rows again with: tokpack build recipe.yaml --out OUT
builder: packed_text
unit_bytes: 6000
seq_len: 32
tokenizer: ../../release-1/tokenizer
mix:
  web:
    filters:
    - - - score
        - '>='
        - 4
    max_docs: 40
    doc_bos: true
    data_files:
      train:
      - ../../release-1/input/texts.jsonl
  notes:
    text_column: body
    doc_eos: false
    special_tokens: parse
    data_files:
      train:
      - ../../release-2/input/notes.jsonl
fingerprint: c22e8d769e9a4ab0

# Build these rows again with: tokpack build recipe.yaml --out OUT
builder: packed_chat
unit_bytes: 6000
seed: 3
dedup: true
validation_fraction: 0.2
origins: true
seq_len: 128
overflow: drop
tokenizer: ../../release-1/tokenizer
mix:
  chats:
    share: 2.0
    data_files:
      train:
      - ../../release-1/input/chats.jsonl
  pairs:
    share: 1.0
    data_files:
      train:
      - ../../release-2/input/pairs.jsonl
fingerprint: 01af026a8c343a2d

import json

from tokpack.builders import PackedText


class Sentences(PackedText):
    def __init__(self, shortest: int = 1, **options):
        super().__init__(**options)
        self.shortest = shortest

    def documents(self, path):
        with open(path, encoding="utf-8") as lines:  # noqa: PTH123
            for line in lines:
                sentences = json.loads(line)["text"].split(". ")
                yield from (text for text in sentences if len(text) >= self.shortest)

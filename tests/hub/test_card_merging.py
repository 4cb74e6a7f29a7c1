import pytest

import tokpack
from tokpack.hub.card_merging import merge_cards
from tokpack.output.card import by_config, make_card, split_card


class Cards:
    """A folder's card and a repository's, through edits, builds and pushes."""

    def __init__(self, config):
        self.config, self.base, self.hub, self.folder = config, "", "", ""
        self.build(16)

    def build(self, seq_len):
        self.provenance = tokpack.build(
            "synthetic", seq_len=seq_len, out=f"out{seq_len}", workers=1
        )
        self.folder = make_card(self.provenance, None, None, self.folder)

    def push(self):
        self.hub = merge_cards(self.base, self.hub, self.folder, self.provenance, self.config)
        self.base = self.folder
        assert (
            merge_cards(self.base, self.hub, self.folder, self.provenance, self.config) == self.hub
        )
        return self.hub

    def edit(self, side, old, new):
        assert old in getattr(self, side)
        setattr(self, side, getattr(self, side).replace(old, new, 1))


@pytest.fixture(params=["default", "short"])
def cards(request):
    cards = Cards(request.param)
    cards.push()
    return cards


def test_with_no_edits_a_push_gives_the_card_of_a_first_push(cards, caplog):
    cards.build(24)
    fresh = merge_cards("", "", cards.folder, cards.provenance, cards.config)
    assert cards.push() == fresh and not caplog.text
    assert (fresh == cards.folder) == (cards.config == "default")
    assert ('load_dataset(PATH, "short", split=' in fresh) == (cards.config == "short")


def test_a_line_edited_on_the_hub_outlasts_builds(cards, caplog):
    cards.edit("hub", "# Synthetic rows of 16 tokens", "# My rows")
    for seq_len in (24, 32):
        cards.build(seq_len)
        assert "# My rows\n" in cards.push() and "# Synthetic rows" not in cards.hub
        assert f"| `row_tokens` | {seq_len * 10} |" in cards.hub
    assert "Check its figures" in caplog.text


def test_a_figure_beside_an_edited_line_is_still_updated(cards):
    cards.edit("hub", "| `rows` |", "| All rows |")
    cards.build(24)
    assert "| All rows |" in cards.push() and "| `row_tokens` | 240 |" in cards.hub


def test_a_section_removed_on_the_hub_stays_away(cards):
    cards.edit(
        "hub", cards.hub[cards.hub.index("## Ledger") : cards.hub.index("## Rebuilding")], ""
    )
    cards.build(24)
    assert "row_tokens" not in cards.push() and "rows of 24 tokens" in cards.hub


def test_a_note_is_added_changed_and_withdrawn_from_the_folder(cards):
    first = cards.hub
    cards.folder += "A note."
    assert "A note." in cards.push()
    cards.edit("folder", "A note.", "Another.")
    assert "Another." in cards.push() and "A note." not in cards.hub
    cards.edit("folder", "Another.", "")
    assert cards.push() == first


def test_a_line_edited_in_both_places_is_there_twice(cards, caplog):
    cards.edit("hub", "## Recipe", "## Method")
    cards.edit("folder", "## Recipe", "## How")
    assert "## Method\n## How\n" in cards.push() and "The same lines" in caplog.text


def test_keys_are_merged_one_by_one(cards, caplog):
    cards.edit("hub", "- pretokenized\n", "- english\nlicense: mit\n")
    cards.edit("hub", "  data_files:", "  default: true\n  data_files:")
    cards.edit("folder", "- tokpack\n", "- tokpack\n- small\n")
    cards.edit("folder", "task_categories:\n- text-generation\n", "license: cc0-1.0\n")
    metadata = split_card(cards.push())[0]
    assert metadata["tags"] == ["tokpack", "english", "small"] and "task_categories" not in metadata
    assert metadata["license"] == "mit" and "'cc0-1.0' in the folder" in caplog.text
    assert by_config(metadata, "configs")[cards.config]["default"] is True


def test_a_card_written_on_the_hub_stays_on_top(cards):
    cards.base, cards.hub = "", "---\r\nlicense: mit\r\n---\r\n# Mine\r\n\r\nWords"
    metadata, text = split_card(cards.push())
    assert (
        metadata["license"] == "mit"
        and text.startswith("# Mine\n\nWords\n")
        and "## Ledger" in text
    )


def test_a_card_that_was_uploaded_by_hand_is_replaced_not_repeated():
    cards = Cards("default")
    cards.hub = cards.folder = cards.folder + "\nMy notes.\n"
    cards.build(24)
    assert cards.push() == cards.folder


def test_a_card_downloaded_from_the_hub_can_be_built_on_and_pushed_back():
    cards, other = Cards("default"), Cards("short")
    other.hub = cards.push()
    cards.folder = cards.hub = other.push().replace(
        "<!-- /tokpack -->\n", "<!-- /tokpack -->\nMine.\n"
    )
    cards.build(24)
    assert cards.push() == cards.folder
    assert cards.hub.count("rows of 16 tokens") == cards.hub.count("rows of 24 tokens") == 1

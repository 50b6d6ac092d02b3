import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gradwire as gw
from gradwire.feed import DatasetError, JsonLines, Mix, Packed, Parquet, Shards
from tests.feed.helpers import feeds_of
from tests.feed.sources.files.writers import pa, pq, write_parts


def rows_of(source, length, **options):
    (feed,) = feeds_of(1, Packed(source, length), batch_size=5, **options)
    return [
        row
        for batch in feed
        for row in zip(*(batch[key].tolist() for key in ("input_ids", "position_ids", "labels")), strict=True)
    ]


def documents_of(lengths):
    """No token is 0, which pads, and each tells its document."""
    return [[1000 * (number + 1) + at for at in range(length)] for number, length in enumerate(lengths)]


def check(rows, documents):
    assert sorted(token for row in rows for token in row[0] if token) == [t for d in documents for t in d]
    for tokens, positions, labels in rows:
        for at, token in enumerate(tokens):
            follows = at > 0 and tokens[at - 1] // 1000 == token // 1000
            assert positions[at] == (positions[at - 1] + 1 if follows else 0)
            assert labels[at] == (token if follows and token else -100)


def test_rows_carry_boundaries_labels_and_padding():
    documents = [[1, 2, 3], torch.tensor([4, 5]), {"input_ids": [6, 7, 8, 9], "labels": [-100, -100, 8, 9]}]
    assert rows_of(documents, 4) == [
        ([1, 2, 3, 4], [0, 1, 2, 0], [-100, 2, 3, -100]),
        ([5, 6, 7, 8], [0, 0, 1, 2], [-100, -100, -100, 8]),
        ([9, 0, 0, 0], [0, 0, 1, 2], [-100] * 4),
    ]


@given(st.lists(st.integers(0, 30), max_size=20), st.integers(1, 12))
def test_no_token_is_lost_or_repeated(lengths, length):
    documents = documents_of(lengths)
    check(rows := rows_of(documents, length, shuffle=True), documents)
    assert len(rows) == -(-sum(lengths) // length)
    check(rows_of(Shards([documents[:3], documents[3:]], iter), length, shuffle=True), documents)


@pytest.mark.parametrize("window_bytes", [2000, 1 << 30])
def test_files_are_packed_with_or_without_their_cache(tmp_path, cache, window_bytes):
    documents = documents_of([0] * 10 + [number * 7 % 23 for number in range(90)])
    pq.write_table(pa.table({"tokens": documents}), tmp_path / "a.parquet", row_group_size=10)
    check(rows := rows_of(Parquet(tmp_path, window_bytes=window_bytes), 16, shuffle=True), documents)
    for block in cache.glob("*/blocks/cuts-*"):
        block.unlink()
    assert rows_of(Parquet(tmp_path, window_bytes=window_bytes), 16, shuffle=True) == rows


def test_tokens_are_counted_once_and_again_for_another_transform(tmp_path):
    calls = []

    def source(longer_from):
        def tokenize(record):
            calls.append(record)
            return [1] * (2 + (record["id"] >= longer_from))

        return JsonLines(tmp_path, transform=tokenize)

    write_parts(tmp_path, "jsonl")
    assert len(rows_of(source(200), 10)) == 40
    calls.clear()
    assert len(feeds_of(1, Packed(source(200), 10), batch_size=1)[0]) == 40 and len(calls) <= 32
    assert len(rows_of(source(0), 10)) == 60
    with pytest.raises(DatasetError, match=r"from line 1 of .*part-03\.jsonl on have another length"):
        rows_of(source(150), 10)
    assert len(rows_of(source(150), 10)) == 45


def test_packed_sources_mix_and_a_mixture_is_not_packed():
    mix = Mix([Packed([[1] * 40], 4), Packed([[2] * 8], 4)], [1, 2])
    (batch,) = feeds_of(1, mix, batch_size=12)[0]
    assert sorted(batch["input_ids"][:, 0].tolist()) == [1] * 4 + [2] * 8
    with pytest.raises(gw.UsageError, match="pack each source"):
        Packed(mix, 4)


@pytest.mark.parametrize("document", ["text", [0.5], [[1, 2]], {"a": [1], "b": [2]}, None])
def test_what_is_no_token_sequence_is_named(document):
    with pytest.raises(DatasetError, match="cannot pack document 1"):
        rows_of([[1], document], 4)

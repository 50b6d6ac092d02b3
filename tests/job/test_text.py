import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gradwire import UsageError
from gradwire.job.text import UNICODE, decode


@given(
    st.text(st.characters(exclude_categories=["Cc", "Cs"], exclude_characters="\ufeff")),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
@example("a:2\n# €\n", "utf-8")  # looks likelier in a DOS code page
@example("# coding: cp850\né", "utf-8")
def test_unicode_comes_back_exactly(text, encoding):
    assert decode(text.encode(encoding), "a file") == text


def test_a_windows_code_page_is_read_only_where_it_is_allowed():
    data = "n1\xa0slots=2 # café…".encode("cp1252")
    assert decode(data, "a file") == "n1\xa0slots=2 # café…"
    with pytest.raises(UsageError, match="a file is not text"):
        decode(data, "a file", UNICODE)


@pytest.mark.parametrize("encoding", ["shift_jis", "gbk", "euc_kr", "koi8_r"])
def test_ascii_survives_beside_any_other_code_page(encoding):
    first, second = decode("a:2 # узел\nb:3\n".encode(encoding), "a file").splitlines()
    assert first.startswith("a:2 # ") and second == "b:3"

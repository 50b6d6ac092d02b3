import pytest

import gradwire as gw
from gradwire.feed import Service
from gradwire.feed.protocol.credentials import read_secret
from tests.feed.helpers import SECRET


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_secret_is_the_same_however_an_editor_saved_it(encoding, tmp_path):
    (tmp_path / "secret").write_bytes(f"{SECRET}\r\n".encode(encoding))
    assert read_secret(tmp_path / "secret") == SECRET.encode()


@pytest.mark.parametrize(
    "key", [bytes(range(120, 152)), "un mot de passe très long".encode("cp1252"), SECRET.encode("utf-16-le")]
)
def test_bytes_that_name_no_encoding_are_the_secret_as_they_are(key, tmp_path):
    (tmp_path / "secret").write_bytes(key)
    assert read_secret(tmp_path / "secret") == key


def test_a_path_is_not_taken_for_the_secret(tmp_path):
    with pytest.raises(gw.UsageError, match="use secret_file"):
        Service("localhost", secret=tmp_path)

"""A messy file gives a clean one's result, or its fault is named. Criteo's reader is tested with ctr.py."""

import gzip
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from examples.readers import census, cifar, files, series, table, voc
from examples.readers.files import DataError
from tests.support.requirements import require_data

ADULT = (
    "31, Private, 1000, HS-grad, 9, Divorced, Sales, Unmarried, White, Female, 0, 0, 40, Canada, <=50K\n"
    "58, ?, 2000, Masters, 14, Widowed, ?, Not-in-family, Other, Male, 500, 0, ?, Peru, >50K\n"
)
HEADER = ",".join(census.COLUMNS) + "\n"
SERIES = "0.5,1.25,-3\n0.75,1e-05,4\n1,2,5.5\n"


def each_line(text, change):
    return "".join(change(number, line) + "\n" for number, line in enumerate(text.splitlines()))


def read(reader, folder, content):
    (folder / "rows").write_bytes(content.encode() if isinstance(content, str) else content)
    return reader.read(folder / "rows")


ANY_TABLE = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "CRLF and BOM": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "a Windows code page": lambda text: ("Données…\n" + text.replace(",", ",\xa0")).encode("cp1252"),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", "  "),
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "title, comment, blank lines": lambda text: (
        "|1x3 Cross validator\n# note\n" + text.replace("\n", "\n\n,,\n")
    ),
    "closing separators": lambda text: text.replace("\n", ",\n"),
    "a stray tab": lambda text: text.replace(",", " , ").replace("\n", "\t\n") if "K" in text else text,
}
ADULT_FORMS = {name: change(ADULT) for name, change in ANY_TABLE.items()} | {
    "full stops": ADULT.replace("K\n", "K.\n"),
    "other missing values": ADULT.replace("?", "NA", 1).replace("?", ""),
    "Kaggle's header": HEADER.replace("sex", "Gender").replace("-", ".") + ADULT,
    "other order": each_line(HEADER + ADULT, lambda _, line: ",".join(line.split(",")[::-1])),
}
SERIES_FORMS = {name: change(SERIES) for name, change in ANY_TABLE.items() if name != "a stray tab"} | {
    "names": "AUD,GBP,CAD\n" + SERIES,
    "dates": "date,a,b,c\n" + each_line(SERIES, lambda n, line: f"1990-01-1{n},{line}"),
    "from pandas": ",0,1,2\n" + each_line(SERIES, lambda n, line: f"{n},{line}"),
}


def test_clean_tables(tmp_path):
    labels, numbers, categories = read(census, tmp_path, ADULT)
    assert labels.tolist() == [0, 1]
    np.testing.assert_equal(numbers[1], [58, 2000, 14, 500, 0, np.nan])
    assert " ".join(categories[1]) == "? masters widowed ? not-in-family other male peru"
    assert read(series, tmp_path, SERIES).tolist() == [[0.5, 1.25, -3], [0.75, 1e-5, 4], [1, 2, 5.5]]


@pytest.mark.parametrize("block_cells", [1, 1 << 20])
@pytest.mark.parametrize("form", ADULT_FORMS)
def test_forms_of_adult(tmp_path, monkeypatch, form, block_cells):
    expected = read(census, tmp_path, ADULT)
    monkeypatch.setattr(table, "BLOCK_CELLS", block_cells)
    np.testing.assert_equal(read(census, tmp_path, ADULT_FORMS[form]), expected)


@pytest.mark.parametrize("form", SERIES_FORMS)
def test_forms_of_a_series(tmp_path, form):
    np.testing.assert_equal(read(series, tmp_path, SERIES_FORMS[form]), read(series, tmp_path, SERIES))


@pytest.mark.parametrize("block_cells", [1, 1 << 20])
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("6.095693e-01,2.5\n7.5e-02,3\n", [[0.6095693, 2.5], [0.075, 3]]),
        ("6.095693e-01,1.e-05\n2,3\n", [[0.6095693, 1e-5], [2, 3]]),
        ("6,095693E-01;0,785\n4,445;1234,567\n", [[0.6095693, 0.785], [4.445, 1234.567]]),
        ("4.445;1.5\n2;3\n", [[4.445, 1.5], [2, 3]]),
        ("0.445;1,5\n4.5;3\n", [[0.445, 1.5], [4.5, 3]]),
        ("31.01.1990;1,5\n1-Feb-90;2\n", [[1.5], [2]]),
    ],
)
def test_numbers_keep_their_values(tmp_path, monkeypatch, content, expected, block_cells):
    monkeypatch.setattr(table, "BLOCK_CELLS", block_cells)
    assert read(series, tmp_path, content).tolist() == expected


@pytest.mark.parametrize("block_cells", [1, 1 << 20])
@pytest.mark.parametrize(
    ("reader", "content", "message"),
    [
        (series, "0,5;7\n4.445;9\n", r"line 2: field 1 .*remove the point.*'4\.445'"),
        (series, "7;-4.445\n9;0,5\n", r"line 1: field 2 .*remove the point.*'-4\.445'"),
        (series, "0.5;7\n4,445;9\n", "line 2: field 1 .*remove the comma.*'4,445'"),
        (series, "4,445;980\n", "line 1: field 1 .*remove the comma.*'4,445'"),
        (series, "1.234.567;5\n", "line 1: field 1 should be a plain number"),
        (census, ADULT.replace(",", ";").replace("31", "31,0").replace("2000", "2.000"), r"line 2.*'2\.000'"),
    ],
    ids=range(6),
)
def test_a_mark_that_may_group_thousands_is_not_guessed(
    tmp_path, monkeypatch, reader, content, message, block_cells
):
    monkeypatch.setattr(table, "BLOCK_CELLS", block_cells)
    with pytest.raises(DataError, match=message):
        read(reader, tmp_path, content)


@pytest.mark.parametrize("padding", range(3))
def test_a_long_file_is_utf_8_wherever_its_sample_ends(tmp_path, padding):
    lines = ["x" * padding, *["€€€€€€€€€€"] * 3000]
    (tmp_path / "text").write_text("\n".join(lines), "utf-8-sig")
    assert list(files.read_lines(tmp_path / "text")) == list(enumerate(lines, 1))


@given(
    arrays(float, st.tuples(st.integers(1, 5), st.integers(1, 4)), elements=st.floats(-1e30, 1e30)),
    st.sampled_from(",;\t |"),
    st.sampled_from(["%.18e", "%.6e", "%.3f"]),
)
def test_any_series_comes_back(tmp_path_factory, rows, separator, form):
    path = tmp_path_factory.getbasetemp() / "series.txt"
    np.savetxt(path, rows, form, separator)
    np.testing.assert_array_equal(series.read(path), np.char.mod(form, rows).astype(float))


@pytest.mark.parametrize(
    ("reader", "content", "message"),
    [
        (census, ADULT + "\n44, Private\n", "line 4: 2 fields"),
        (census, ADULT.replace("Canada, ", "").replace("Peru, ", ""), "line 1: 14 fields"),
        (census, ADULT.replace("31", "old"), "line 1: field 1 should be a plain number"),
        (census, ADULT.replace("2000", "2.001"), "line 2: field 3 should be a whole number"),
        (census, ADULT.replace(">50K", ""), "line 2: field 15 should be >50K or <=50K"),
        (census, HEADER.replace("race", "x") + ADULT, "0 columns race"),
        (census, HEADER, "no rows"),
        (series, SERIES.replace("1e-05", ""), "line 2: field 2 should be a number"),
        (series, "NA,NA,NA\n" + SERIES, "line 1: field 1 should be a number"),
        (series, SERIES.replace("0.75", "#DIV/0!"), "line 2: field 1 should be a plain number"),
        (series, SERIES_FORMS["dates"] + "Total,2,3,6\n", "line 5: field 1"),
    ],
    ids=range(11),
)
def test_a_fault_is_named_with_its_file_and_line(tmp_path, reader, content, message):
    with pytest.raises(DataError, match=f"rows.*{message}"):
        read(reader, tmp_path, content)


def test_the_real_tables_are_read_whole():
    sizes = [len(census.read(require_data("adult") / name).labels) for name in ("adult.data", "adult.test")]
    assert sizes == [32_561, 16_281]
    assert series.read(require_data("exchange_rate") / "exchange_rate.txt.gz").shape == (7588, 8)


def test_cifar(tmp_path):
    with pytest.raises(DataError, match="cifar-10-binary"):
        cifar.read(tmp_path, "train")
    (folder := tmp_path / "cifar-10-batches-bin").mkdir()
    record = bytes([7] + [1] * 1024 + [2] * 1024 + [3] * 1024)
    (folder / "data_batch_1.bin").write_bytes(record)
    for name in ("data_batch_1.bin.gz", "data_batch_2.bin.gz"):
        (folder / name).write_bytes(gzip.compress(record))
    images, labels = cifar.read(tmp_path, "train")
    assert (labels.tolist(), images[1, :, 5, 9].tolist()) == ([7, 7], [1, 2, 3])
    for content, message in [(record + record[:9], "record 2 is cut"), (b"\x0a" + record[1:], "label 10")]:
        (folder / "test_batch.bin").write_bytes(content)
        with pytest.raises(DataError, match=f"test_batch.bin.*{message}"):
            cifar.read(tmp_path, "test")


def test_every_kind_of_voc_mask_gives_the_palette_indices(tmp_path):
    for pair in voc.pairs(require_data("voc"), "val")[:2]:
        with Image.open(pair.mask) as original:
            expected, rgb = np.array(original), original.convert("RGB")
            numbers = Image.fromarray(expected)
            masks = [
                original.copy(),
                rgb,
                rgb.convert("RGBA"),
                rgb.quantize(32),
                numbers,
                numbers.convert("RGB"),
            ]
        copy = voc.Pair(pair.photo, tmp_path / "mask.png")
        for mask in [*masks, numbers.convert("P")]:
            mask.save(copy.mask)
            np.testing.assert_array_equal(voc.read(copy)[1], expected)
    rgb.putpixel((4, 2), (1, 2, 3))
    for mask, message in [(rgb, r"row 2, column 4: \(1, 2, 3\)"), (numbers.resize((9, 9)), "the size")]:
        mask.save(copy.mask)
        with pytest.raises(DataError, match=f"mask.png.*{message}"):
            voc.read(copy)


def test_voc_lists(tmp_path):
    root = shutil.copytree(require_data("voc"), tmp_path / "voc", copy_function=shutil.copyfile)
    [listing] = root.rglob("val.txt")
    listing.write_bytes(
        b"\xef\xbb\xbf2007_000032\r\n\r\n/JPEGImages/2007_000033.jpg /Masks/2007_000033.png\r\n"
    )
    assert [pair.mask.stem for pair in voc.pairs(root, "val")] == ["2007_000032", "2007_000033"]
    listing.write_text("2007_000032\nabsent\n")
    with pytest.raises(DataError, match=r"val\.txt, line 2: there is no .*absent\.jpg"):
        voc.pairs(root, "val")

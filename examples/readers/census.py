"""The Adult census records, in UCI's form or with a header, and synthetic records like them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from .decimals import Numbers
from .files import DataError
from .table import Block, count_values, read_blocks

COLUMNS = [
    *("age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation"),
    *("relationship", "race", "sex", "capital-gain", "capital-loss", "hours-per-week", "native-country"),
    "income",
]
NUMBERS = ["age", "fnlwgt", "education-num", "capital-gain", "capital-loss", "hours-per-week"]
CATEGORIES = [name for name in COLUMNS[:-1] if name not in NUMBERS]
# As OpenML's, Kaggle's and TensorFlow's copies name them.
_ALIASES = {"gender": "sex", "educational-num": "education-num"} | dict.fromkeys(
    ["class", "label", "salary", "income-bracket"], "income"
)


class Records(NamedTuple):
    labels: np.ndarray  # 1 for an income above 50K
    numbers: np.ndarray  # a column for each of NUMBERS; missing is NaN
    categories: np.ndarray  # a column of lower-case text for each of CATEGORIES; missing is "?"


def read(path: Path) -> Records:
    # A record has six numbers. Half of that tells a damaged one from a title.
    blocks = read_blocks(path, {*COLUMNS, *_ALIASES}, lambda fields: count_values(fields) >= 3)
    decimals = Numbers()
    parts = [_records(block.without_empty_rows(), decimals) for block in blocks]
    if not sum(len(part.labels) for part in parts):
        raise DataError(f"{path} holds no rows")
    return Records(*map(np.concatenate, zip(*parts, strict=True)))


def _records(block: Block, decimals: Numbers) -> Records:
    names = _column_names(block)
    income, numbers, categories = (
        block.select([names.index(name) for name in group]) for group in (["income"], NUMBERS, CATEGORIES)
    )
    labels = income.matrix(pc.replace_substring_regex(pc.ascii_upper(income.text), r'[\s"]|\.$', ""))
    income.require(np.isin(labels, [">50K", "<=50K", "1", "0"]), ">50K or <=50K")
    values = decimals.read(numbers)
    numbers.require(
        np.isnan(values) | ((values >= 0) & (values == np.round(values))), "a whole number from 0"
    )
    text = categories.matrix(pc.utf8_lower(pc.utf8_trim(categories.text, '"')))
    is_high = np.isin(labels[:, 0], [">50K", "1"])
    return Records(is_high.astype(np.float32), values, np.where(categories.is_missing(), "?", text))


def _column_names(block: Block) -> list[str]:
    if block.header is None:
        if len(block.columns) < len(COLUMNS) or not block.is_empty()[:, len(COLUMNS) :].all():
            raise DataError(
                f"{block.path}, line {block.lines[0]}: {len(block.columns)} fields, "
                f"where Adult's records have {len(COLUMNS)}"
            )
        return COLUMNS
    names = [_ALIASES.get(name, name) for name in block.header]
    for name in COLUMNS:
        if names.count(name) != 1:
            raise DataError(f"{block.path}: the header has {names.count(name)} columns {name}, not one")
    return names


def synthetic(count: int, seed: int) -> Records:
    """From one hidden logistic model for every seed, with about a quarter of high incomes."""
    model, draws = np.random.default_rng(0), np.random.default_rng([1, seed])
    effects, slopes = model.normal(0, 0.6, (len(CATEGORIES), 12)), model.normal(0, 0.6, len(NUMBERS))
    codes = draws.integers(12, size=(count, len(CATEGORIES)))
    traits = draws.normal(size=(count, len(NUMBERS)))
    logits = effects[np.arange(len(CATEGORIES)), codes].sum(1) + traits @ slopes
    labels = logits - effects.mean(1).sum() - 1.8 > draws.logistic(size=count)
    return Records(labels.astype(np.float32), np.round(np.exp(3 + traits / 3)), codes.astype(str))

"""Files that are sorted by label teach a model as much as shuffled data in memory does."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

import gradwire as gw
from examples.mnist import load_mnist
from tests.support.requirements import require_data


def accuracy_after_an_epoch(source, held_out):
    torch.manual_seed(0)
    model = nn.Linear(784, 10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in gw.Feed(source, batch_size=50, shuffle=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch["pixels"]), batch["label"]).backward()
        optimizer.step()
    images, labels = held_out
    return (model(images.flatten(1)).argmax(1) == labels).float().mean().item()


@pytest.mark.slow
def test_sorted_mnist_reaches_the_accuracy_of_a_full_shuffle(tmp_path):
    folder = require_data("mnist")
    images, labels = load_mnist(folder, "train")[:10_000]
    labels, order = labels.sort(stable=True)
    pixels, held_out = images[order].flatten(1), load_mnist(folder, "test")[:]
    for part, (rows, classes) in enumerate(zip(pixels.chunk(10), labels.chunk(10), strict=True)):
        column = pa.FixedSizeListArray.from_arrays(rows.flatten().numpy(), 784)
        table = pa.table({"pixels": column, "label": classes.numpy()})
        pq.write_table(table, tmp_path / f"{part}.parquet", row_group_size=20)
    sources = [
        torch.utils.data.StackDataset(pixels=pixels, label=labels),
        gw.feed.Parquet(tmp_path),
        gw.feed.Parquet(tmp_path, window_bytes=pixels.nbytes // 4),
    ]
    in_memory, whole, windowed = (accuracy_after_an_epoch(source, held_out) for source in sources)
    print(f"accuracy: {in_memory:.3f} from memory, {whole:.3f} from files, {windowed:.3f} in four windows")
    assert whole == in_memory > 0.85
    assert windowed > in_memory - 0.02

import pytest
import torch

import gradwire as gw
from tests.export.models import Ranker, Recommender
from tests.export.triton_server import serving

pytestmark = pytest.mark.service


def test_triton_serves_both_formats_from_a_bucket(minio, bucket, tmp_path):
    repository = f"{bucket}/models"
    old, new = Ranker(seed=0), Ranker(seed=1).eval()
    gw.export.triton(new, Ranker.batch(1), repository, "graph", max_batch_size=8)
    for model in (old, new):
        gw.export.triton(model, Ranker.batch(1), repository, "script", format="torchscript")

    address = minio.endpoint.removeprefix("http://")
    with serving(repository.replace("s3://", f"s3://{address}/"), tmp_path) as infer:
        for rows in (1, 5):
            features, item = Ranker.batch(rows)
            logits, best = new(features, item).values()
            item, best = item[:, None], best[:, None]
            torch.testing.assert_close(
                infer("graph", features=features, item=item), (1, {"logits": logits, "best": best})
            )
            torch.testing.assert_close(
                infer("script", features__0=features, item__1=item),
                (2, {"logits__0": logits, "best__1": best}),
            )
        with pytest.raises(RuntimeError, match="batch-size must be <= 8"):
            infer("graph", features=torch.zeros(9, 4), item=torch.zeros(9, 1, dtype=torch.int64))


def test_triton_serves_tables_with_raw_ids_and_bags_of_any_length(tmp_path):
    model, repository = Recommender().eval(), tmp_path / "models"
    gw.export.triton(model, model.batch([1, 2], seed=0), repository, "offsets")
    gw.export.triton(
        model, model.batch([1, 2], seed=0, is_padded=True), repository, "padded", format="torchscript"
    )
    with serving(repository, tmp_path) as infer, torch.no_grad():
        for lengths in ([4], [0, 7, 1, 0, 3]):
            user, tags = model.batch(lengths, seed=1)
            served = infer("offsets", user=user, tags_0=tags[0], tags_1=tags[1], tags_2=tags[2])
            torch.testing.assert_close(served, (1, {"output": model(user, tags)}))
            user, tags = model.batch(lengths, seed=1, is_padded=True)
            served = infer("padded", user__0=user[:, None], tags_0__1=tags[0], tags_2__2=tags[2])
            torch.testing.assert_close(served, (1, {"output__0": model(user, tags)}))

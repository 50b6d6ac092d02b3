"""The wire contract of the data feed in AWS's example: names, limits and the encoding of a batch."""

import math
from typing import Any

import numpy as np
import torch

from gradwire.errors import ProtocolError
from gradwire.feed.batch.codec import tensor_bytes
from gradwire.feed.errors import DatasetError
from gradwire.feed.proto.aws_pb2 import Dummy, Example
from gradwire.feed.protocol.rpc import Method

SERVICE = "DatasetFeed"
GET_EXAMPLES = Method(SERVICE, "get_examples", "unary_stream", Dummy, Example)
SHUTDOWN = Method(SERVICE, "shutdown", "unary_unary", Dummy, Dummy)
MAX_MESSAGE_BYTES = 200 << 20
_FIELD_OVERHEAD_BYTES = 12


def encode(batch: Any, batch_size: int) -> Example:
    """Raises `DatasetError` for a batch that the protocol would garble."""
    pair = isinstance(batch, (list, tuple)) and len(batch) == 2
    if not (pair and all(isinstance(part, (torch.Tensor, np.ndarray)) for part in batch)):
        raise DatasetError("AWS's protocol carries two tensors: make each sample an (image, label) pair")
    images, labels = map(torch.as_tensor, batch)
    if images.shape[:1] != (batch_size,) or labels.numel() != batch_size or images.is_complex():
        raise DatasetError(
            f"AWS's protocol carries {batch_size} real images with one label each, not {images.dtype} "
            f"of shape {tuple(images.shape)} with labels of shape {tuple(labels.shape)}"
        )
    for label in labels.reshape(-1).tolist():
        if label not in range(-128, 128):
            raise DatasetError(
                f"the label {label} does not fit the int8 of AWS's protocol; read this source with gw.Feed"
            )
    nbytes = 4 * images.numel() + batch_size
    if nbytes + _FIELD_OVERHEAD_BYTES > MAX_MESSAGE_BYTES:
        raise DatasetError(f"a batch of {nbytes} bytes is over AWS's limit of 200 MiB; lower --batch-size")
    return Example(
        image=tensor_bytes(images.float()).tobytes(), label=tensor_bytes(labels.to(torch.int8)).tobytes()
    )


def decode(example: Example, image_shape: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    image, labels = example.image, np.frombuffer(example.label, np.int8)
    expected = 4 * len(labels) * math.prod(image_shape)
    if len(image) != expected:
        raise ProtocolError(
            f"a batch has {len(labels)} labels and {len(image)} bytes of images, where image_shape="
            f"{image_shape} needs {expected}; pass the shape of one image as the server makes it"
        )
    images = np.frombuffer(image, np.float32).reshape(len(labels), *image_shape)
    return torch.from_numpy(images.copy()), torch.from_numpy(labels.astype(np.int64))

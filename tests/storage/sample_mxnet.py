"""What MXNet 1.9.1 ran to write the fixtures. `benchmarks/kv/install_mxnet.sh` makes its environment:

.tools/mxnet/bin/python tests/storage/sample_mxnet.py tests/storage/fixtures/mxnet
"""

import os
import sys

import mxnet as mx
import numpy as np

os.chdir(sys.argv[1])
mx.random.seed(0)
matrix = mx.nd.arange(6).reshape(2, 3)
holes = mx.nd.array([[0, 0], [1, 2], [0, 0], [0, 3]])
types = ("float16", "float32", "float64", "uint8", "int8", "int32", "int64", "bool")
mx.nd.save(
    "arrays.params",
    {name: matrix.astype(name) for name in types}
    | {"bfloat16": mx.nd.amp_cast(matrix, dtype=np.dtype([("bfloat16", np.uint16)]))}
    | {layout: holes.tostype(layout) for layout in ("row_sparse", "csr")}
    | {f"empty {layout}": mx.nd.zeros((4, 2), stype=layout) for layout in ("row_sparse", "csr")},
)
mx.nd.save("list.params", [matrix, matrix[1]])

network = mx.gluon.nn.HybridSequential(prefix="net_")
with network.name_scope():
    network.add(mx.gluon.nn.Embedding(5, 2), mx.gluon.nn.Dense(3), mx.gluon.nn.BatchNorm())
network.initialize(mx.init.Normal(1))
network.hybridize()
ids = mx.nd.array([4, 0, 2])
with mx.autograd.record():
    network(ids)  # moves the batch statistics
mx.nd.save("results.params", {"ids": ids, "outputs": network(ids)})
network.save_parameters("gluon.params")
network.export("exported")
os.remove("exported-symbol.json")

mx.npx.set_np()
mx.npx.save("numpy.params", {"scalar": mx.np.array(7.0), "no rows": mx.np.zeros((0, 3))})

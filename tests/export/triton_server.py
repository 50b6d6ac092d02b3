"""The real Triton server from NVIDIA's pytriton wheel, on loopback."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sysconfig
import urllib.error
import urllib.request
from pathlib import Path

import torch

from tests.storage.minio import free_port, wait_until_ready
from tests.support.requirements import TOOLS, require_program

_TYPE_BY_DTYPE = {torch.float32: "FP32", torch.int64: "INT64"}


@contextlib.contextmanager
def serving(repository, scratch):
    """Yields `infer(model, **inputs)`, which gives the version that answered and its outputs by name."""
    program = Path(require_program("tritonserver", "run .ci/setup/storage.sh")).resolve()
    backends = scratch / "backends"
    for backend in ("pytorch", "onnxruntime"):
        (backends / backend).mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("stand_in_backend.py"), backends / backend / "model.py")
    (backends / "python").symlink_to(program.parents[1] / "backends/python")
    port, log = free_port(), scratch / "triton.log"
    command = [
        *(program, f"--model-repository={repository}", f"--backend-directory={backends}"),
        *("--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=false", "--allow-metrics=false"),
        "--disable-auto-complete-config",  # so that nothing can make up for a wrong config
        "--backend-config=python,shm-default-byte-size=4194304",
        "--exit-timeout-secs=1",
    ]
    environment = os.environ | {
        "PATH": f"{TOOLS.resolve() / 'triton/venv/bin'}:{os.environ['PATH']}",
        "STAND_IN_PACKAGES": str(Path(torch.__file__).parents[1]),
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
        "TMPDIR": str(scratch),
    }
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def infer(model, **inputs):
        tensors = [
            {
                "name": name,
                "datatype": _TYPE_BY_DTYPE[x.dtype],
                "shape": x.shape,
                "data": x.flatten().tolist(),
            }
            for name, x in inputs.items()
        ]
        body = json.dumps({"inputs": tensors}).encode()
        try:
            with direct.open(f"http://127.0.0.1:{port}/v2/models/{model}/infer", body, 60) as response:
                reply = json.load(response)
        except urllib.error.HTTPError as refusal:
            raise RuntimeError(refusal.read().decode()) from None
        outputs = {
            item["name"]: torch.tensor(item["data"]).reshape(item["shape"]) for item in reply["outputs"]
        }
        return int(reply["model_version"]), outputs

    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        wait_until_ready(process, f"http://127.0.0.1:{port}/v2/health/ready", log)
        yield infer
    finally:
        process.terminate()  # an orderly end removes the backends' shared memory
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(log.read_text())

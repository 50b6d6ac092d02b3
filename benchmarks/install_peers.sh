#!/bin/sh
# TorchRec and torchft. Their own requirements would bring a CUDA build of torch, so they are named here.
set -eu
peers="${GRADWIRE_TOOLS:-.tools}/peers"
install() { "${PYTHON:-.venv/bin/python}" -m pip install --quiet --target "$peers" "$@"; }

install opentelemetry-sdk==1.39.1 opentelemetry-exporter-otlp-proto-http==1.39.1 importlib_metadata==8.7.0
# These bring an older protobuf, which would hide the project's.
rm -rf "$peers/google/protobuf" "$peers/google/_upb" "$peers"/protobuf-*
rm -rf "${peers:?}/bin" # pip adds nothing to a folder that exists, and torchft's lighthouse belongs there
install --no-deps torchrec==1.8.0 fbgemm-gpu-cpu==1.8.0 torchft==0.2.0 iopath lightning-utilities mypy-extensions \
    orjson portalocker pyre-extensions pyvers tensordict torchdata torchmetrics tqdm typing-inspect

#!/bin/bash
# Installs the real servers that the storage and export tests run against: MinIO and Triton.
set -euo pipefail

mkdir -p "${GRADWIRE_TOOLS:-.tools}/bin"
tools=$(realpath "${GRADWIRE_TOOLS:-.tools}")

if [ ! -x "$tools/bin/minio" ]; then
    rm -rf "$tools/minio"
    micromamba create --yes --quiet --prefix "$tools/minio" --channel conda-forge minio-server
    ln -sf "$tools/minio/bin/minio" "$tools/bin/minio"
fi

# NVIDIA's wheel holds a CPU build of the server. Its Python backend returns empty outputs under NumPy 2,
# so it gets an environment of its own with NumPy 1.
if [ ! -x "$tools/bin/tritonserver" ]; then
    rm -rf "$tools/triton"
    .venv/bin/python -m pip install --quiet --no-deps --no-compile --target "$tools/triton/wheel" nvidia-pytriton==0.7.0
    .venv/bin/python -m venv --without-pip "$tools/triton/venv"
    .venv/bin/python -m pip --python "$tools/triton/venv/bin/python" install --quiet numpy==1.26.4
    server=$tools/triton/wheel/pytriton/tritonserver
    python_version=$(.venv/bin/python -c 'import sys; print("%d.%d" % sys.version_info[:2])')
    cp "$server/python_backend_stubs/$python_version/triton_python_backend_stub" "$server/backends/python/"
    chmod +x "$server/bin/tritonserver" "$server/backends/python/triton_python_backend_stub"
    ln -sf "$server/bin/tritonserver" "$tools/bin/tritonserver"
fi

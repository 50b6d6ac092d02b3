#!/bin/sh
# MXNet 1.9.1 imports only with an old NumPy, so it gets an environment of its own. Needs Python 3.11 or older.
set -eu
environment="${GRADWIRE_TOOLS:-.tools}/mxnet"
"${PYTHON:-python3}" -m venv "$environment"
"$environment/bin/pip" install --quiet mxnet==1.9.1 numpy==1.23.5

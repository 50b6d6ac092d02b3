#!/bin/bash
# Installs the cluster engines that tests/clusters runs against. The tests start every daemon themselves,
# inside network namespaces of their own.
set -euo pipefail
tools=${GRADWIRE_TOOLS:-.tools}

missing=()
for package in iproute2 openssh-client openssh-server openmpi-bin slurmctld slurmd slurm-client munge; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
done
if ((${#missing[@]})); then
    # Debian starts a daemon as soon as it is installed, unless this file forbids it.
    if [[ ! -e /usr/sbin/policy-rc.d ]]; then
        trap 'rm -f /usr/sbin/policy-rc.d' EXIT
        printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
        chmod +x /usr/sbin/policy-rc.d
    fi
    apt-get update -q
    DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends "${missing[@]}"
fi

# SageMaker's toolkit brings some thirty packages, which have no place in the project's environment.
if [[ ! -d $tools/sagemaker ]]; then
    rm -rf "$tools/sagemaker.partial"
    .venv/bin/pip install -q --no-compile --target "$tools/sagemaker.partial" sagemaker-training==5.1.4
    mv "$tools/sagemaker.partial" "$tools/sagemaker"
fi

# Only MPICH's launcher, which stays out of the way of Open MPI's.
if [[ ! -x $tools/bin/mpiexec.hydra ]]; then
    .venv/bin/pip install -q --no-deps --upgrade --target "$tools/mpich" mpich==5.0.2
    mkdir -p "$tools/bin"
    cp "$tools"/mpich/bin/{hydra_pmi_proxy,mpiexec.hydra} "$tools/bin"
fi

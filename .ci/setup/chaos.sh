#!/bin/bash
# Installs nftables, with which tests/chaos cuts off hosts. Its rules exist only in those tests' namespaces.
set -euo pipefail

if ! dpkg-query -W -f '${Status}' nftables 2>/dev/null | grep -q 'ok installed'; then
    apt-get update -q
    # Debian's package leaves its service disabled, so this machine's own firewall stays as it is.
    DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends nftables
fi

#!/usr/bin/env bash
# Finds or installs the servers that the store tests run against, or with the argument "slurm",
# Slurm. It always exits 0: the tests skip what is missing, or fail if CI=true.
set -u
servers="$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)/.servers"

have() {
  local name
  for name in "$@"; do
    if command -v "$name" >/dev/null || [ -x "$servers/$name/bin/$name" ]; then
      return 0
    fi
  done
  return 1
}

from_debian() {
  [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null && timeout 300 apt-get update -qq &&
    DEBIAN_FRONTEND=noninteractive timeout 600 apt-get install -qq --no-install-recommends "$@"
}

# fetch DEBIAN_PACKAGE PROGRAM [PROGRAM THAT WILL ALSO DO...]
fetch() {
  local package=$1 program=$2
  shift
  if ! have "$@" && command -v micromamba >/dev/null; then
    timeout 600 micromamba create --quiet --yes --prefix "$servers/$program" \
      --override-channels --channel conda-forge "$program"
  fi
  have "$@" || from_debian "$package"
  have "$@" || echo "Could not get $program. Put it on PATH, or the tests that need it are skipped."
}

if [ "${1:-}" = slurm ]; then
  { have slurmd && have slurmctld && have srun && have munged; } ||
    from_debian slurmd slurmctld slurm-client munge ||
    echo "Could not get Slurm. Put it and MUNGE on PATH, or the tests that need them are skipped."
  exit 0
fi

fetch redis-server redis-server valkey-server
fetch etcd-server etcd
fetch openssl openssl
exit 0

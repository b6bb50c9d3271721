#!/usr/bin/env bash
# Runs a suite of benchmarks/suites.py, from any directory. Without arguments it lists the suites and the variables.
set -euo pipefail

root=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"
exec "${PYTHON:-python3}" -m benchmarks "$@"

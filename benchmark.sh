#!/usr/bin/env bash
# Trains every script across envs and seeds, on this machine or on Slurm, and writes a report.
set -euo pipefail
root=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
python=python3
[[ ${VIRTUAL_ENV-} || ! -x $root/.venv/bin/python ]] || python=$root/.venv/bin/python
python=${PYTHON:-$python}
if ! "$python" -c 'import importlib.util as u; exit(not u.find_spec("flax"))' 2>/dev/null; then
  echo "error: $python lacks the project's libraries: activate their environment, or set PYTHON" >&2
  exit 2
fi
exec "$python" "$root/benchmarks/run.py" "$@"

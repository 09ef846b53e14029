#!/usr/bin/env bash
# Trains every script across envs and seeds, on this machine or on Slurm, and writes a report.
set -euo pipefail

usage() {
  cat <<'END'
usage: benchmark.sh [OPTION...] [-- FLAG...]

  --preset NAME      quick (minutes; the default), published (the docs' scores) or full (the papers')
  --out DIR          where runs, logs, datasets and the report go (default: benchmark/PRESET)
  --scripts FILE...  only these scripts: ours by name, or a fork by its path
  --envs ID...       these envs; Atari ids go to PPO, and all others to the other scripts
  --seeds N...       these seeds
  --steps N          the length of online runs, and of those that collect datasets
  --updates N        the length of offline runs
  --name TEXT        added to each run's name, to keep a variant apart
  --workers N        runs at a time (default: one per core; on Slurm, no limit)
  --slurm            submit job arrays and return
  --sbatch OPTION    an option for sbatch, such as --gres=gpu:1; give it once for each
  --dry-run          print the commands and change nothing
  -- FLAG...         passed to every chosen script as they are

Run it again with the same --out to skip what is finished and resume the rest.
PYTHON chooses the interpreter. It needs Linux.
END
}

SELF=$(realpath "${BASH_SOURCE[0]}")
ROOT=$(dirname "$SELF")
source "$ROOT/benchmarks/presets.sh"
source "$ROOT/benchmarks/plan.sh"
source "$ROOT/benchmarks/tasks.sh"
OURS=(sac_jax sac_rnn_jax ppo_atari_jax cql_jax rank_bc_jax)

refuse() {
  echo "error: $*" >&2
  exit 2
}

parse() {
  preset=quick out="" steps="" updates="" suffix="" workers="" slurm="" dry_run=""
  scripts=() envs=() seeds=() sbatch_options=() extra=()
  local option values
  while (($#)); do
    option=$1 values=()
    shift
    case $option in
      -h | --help) usage && exit ;;
      --) extra=("$@") && break ;;
      --slurm) slurm=1 && continue ;;
      --dry-run) dry_run=1 && continue ;;
      --sbatch) (($#)) && values=("$1") && shift ;;
      --scripts | --envs | --seeds) while (($#)) && [[ $1 != --* ]]; do values+=("$1") && shift; done ;;
      --preset | --out | --steps | --updates | --name | --workers) [[ ${1---} != --* ]] && values=("$1") && shift ;;
      --*=*) set -- "${option%%=*}" "${option#*=}" "$@" && continue ;;
      *) refuse "unknown option $option: see --help. Flags for the scripts go after --" ;;
    esac
    [[ ${values[0]-} ]] || refuse "$option needs a value"
    case $option in
      --preset) preset=${values[0]} ;;
      --out) out=${values[0]} ;;
      --steps) steps=${values[0]} ;;
      --updates) updates=${values[0]} ;;
      --name) suffix=-${values[0]} ;;
      --workers) workers=${values[0]} ;;
      --scripts) scripts+=("${values[@]}") ;;
      --envs) envs+=("${values[@]}") ;;
      --seeds) seeds+=("${values[@]}") ;;
      --sbatch) sbatch_options+=("${values[0]}") ;;
    esac
  done
  out=$(realpath -m -- "${out:-benchmark/$preset}")
  ((${#scripts[@]})) || scripts=("${OURS[@]}")
}

check() {
  local x
  declare -F "preset_$preset" >/dev/null || refuse "--preset must be quick, published or full"
  for x in "${steps:-1}" "${updates:-1}" "${workers:-1}"; do
    [[ $x =~ ^[1-9][0-9]{0,9}$ ]] || refuse "--steps, --updates and --workers take a whole number above 0, not $x"
  done
  for x in "${seeds[@]}"; do
    [[ $x =~ ^(0|[1-9][0-9]*)$ ]] || refuse "--seeds takes whole numbers with spaces between, not $x"
  done
  for x in "${extra[@]//_/-}"; do
    [[ ! $x =~ ^--(seed|env-id|exp-name|run-dir|save-dataset|eval-only|help)(=|$) ]] ||
      refuse "${x%%=*} cannot go to every run: see --seeds, --envs, --name and --out"
  done
  ((${#sbatch_options[@]} == 0)) || [[ $slurm ]] || refuse "--sbatch needs --slurm"
  [[ ! $slurm || $dry_run ]] || command -v sbatch >/dev/null || refuse "--slurm needs sbatch"
}

find_python() {
  local name=python3
  [[ ${VIRTUAL_ENV-} || ! -x $ROOT/.venv/bin/python ]] || name=$ROOT/.venv/bin/python
  python=$(command -v "${PYTHON:-$name}") || refuse "cannot find ${PYTHON:-$name}: set PYTHON"
  python=$(realpath -s "$python")
  "$python" -c 'import importlib.util as u; exit(not u.find_spec("flax"))' ||
    refuse "$python lacks the project's libraries: activate their environment, or set PYTHON"
}

main() {
  case ${1-} in  # how a worker or a Slurm job calls this file, with the list in OUT/logs
    --task) out=${2%/logs/*} && eval "run_task $(sed -n "$3p" "$2")"; exit ;;
    --conclude) out=${2%/logs/*} python=$3 && mapfile -t tasks <"$2" && conclude "${tasks[@]}"; exit ;;
  esac
  parse "$@"
  check
  find_python
  plan
  task_file=$out/logs/tasks
  if [[ $dry_run ]]; then
    for line in "${tasks[@]}"; do
      eval "set -- $line"
      is_done "$@" && printf '# finished: '
      printf '%q ' "${@:4}" && echo
    done
    [[ $slurm ]] || exit 0
  else
    mkdir -p "$out/logs" "$out/runs" 2>/dev/null || refuse "cannot write in --out $out"
    task_file=$(mktemp "$task_file.XXXXXX")
    printf '%s\n' "${tasks[@]}" >"$task_file"
  fi
  if [[ $slurm ]]; then run_on_slurm; else run_here; fi
}

main "$@"

# shellcheck shell=bash
# Runs benchmark.sh's tasks, on this machine or on Slurm.

# Passes a signal on and waits, so that each run saves a checkpoint and none is left behind.
stop_on_signals() {
  trap 'stop 130' INT
  trap 'stop 143' TERM HUP
}

stop() {
  trap '' INT TERM HUP
  jobs -p | xargs -r kill 2>/dev/null || true
  wait
  exit "$1"
}

# The log's .done file holds the task that last succeeded, so a changed command is not skipped.
is_done() { [[ -e $2 && $(cat "$out/logs/$1.done" 2>/dev/null) == "$(printf '%q ' "$@")" ]]; }

run_task() {
  local name=$1 needed=$3 script=$5 stamp=$out/logs/$1.done copy=${*: -1}/${5##*/} note=""
  stop_on_signals
  exec 9>"$out/logs/.$name.lock"
  if ! flock -n 9; then
    echo "waiting  $name: another call has it"
    flock 9 &
    wait $!
  fi
  # The run's folder keeps a copy of the script that began it.
  [[ ! -e $copy ]] || cmp -s "$script" "$copy" || note=" (begun by another text of ${script##*/})"
  if is_done "$@"; then
    echo "skipped  $name$note"
  elif [[ $note && -e $stamp ]] && ! grep -qF "$(printf ' %q ' "$script")" "$stamp"; then
    fail "$name" "another script of this name trained here"
  elif [[ $needed && ! (-e $needed && -e ${needed%.npz}/result.json) ]]; then # or only in part
    fail "$name" "its dataset was not collected: $needed"
  else
    [[ ! -e ${*: -1}/result.json ]] || note+=" (it had finished, and goes on only to a larger total)"
    echo "started  $name$note"
    PYTHONUNBUFFERED=1 PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$ROOT \
      setpriv --pdeathsig TERM "${@:4}" >>"$out/logs/$name.log" 2>&1 &
    wait $! || fail "$name" "exit status $?"
    printf '%q ' "$@" >"$stamp"
    echo "finished $name"
  fi
}

fail() {
  echo "benchmark.sh: $2" >>"$out/logs/$1.log"
  echo "FAILED   $1"
  exit 1
}

# Writes the report, names each failed task, and fails if there is one.
conclude() {
  local line words failed=() status=0
  flock "$out/logs/.report.lock" "$python" "$ROOT/benchmarks/report.py" "$out/runs" --out "$out/report" || status=1
  for line in "$@"; do
    eval "words=($line)"
    is_done "${words[@]}" || failed+=("$out/logs/${words[0]}.log")
  done
  for line in "${failed[@]}"; do
    echo "FAILED: $line"
    grep -s '[[:alnum:]]' "$line" | tail -n 4 | sed 's/^/  /' || true
    status=1
  done >&2
  ((${#failed[@]} == 0)) || echo "Call again to resume them. Other flags need a new --name or --out." >&2
  return $status
}

# Each worker has cores of its own and an equal share of a GPU's memory.
run_here() {
  local cores running=() collectors=() i slot first count share
  read -ra cores < <("$python" -c 'import os; print(*sorted(os.sched_getaffinity(0)))')
  workers=${workers:-${#cores[@]}}
  workers=$((workers < ${#tasks[@]} ? workers : ${#tasks[@]}))
  count=$((${#cores[@]} > workers ? ${#cores[@]} / workers : 1))
  export XLA_PYTHON_CLIENT_PREALLOCATE=${XLA_PYTHON_CLIENT_PREALLOCATE-false}
  share=$(printf '0.%03d' $((900 / workers)))
  export XLA_PYTHON_CLIENT_MEM_FRACTION=${XLA_PYTHON_CLIENT_MEM_FRACTION-$share}
  stop_on_signals
  for i in "${!tasks[@]}"; do
    if ((i == ${#tasks[@]} - ${#offline[@]} && ${#collectors[@]})); then wait "${collectors[@]}" 2>/dev/null || true; fi
    slot=0
    while kill -0 "${running[slot]-}" 2>/dev/null; do
      slot=$(((slot + 1) % workers))
      ((slot)) || wait -n || true
    done
    first=$((slot * count % ${#cores[@]}))
    taskset -c "$(IFS=, && echo "${cores[*]:first:count}")" setpriv --pdeathsig TERM bash "$SELF" --task "$task_file" $((i + 1)) &
    running[slot]=$!
    ((i >= ${#collecting[@]})) || collectors+=($!)
  done
  wait
  conclude "${tasks[@]}"
}

# submit NAME COMMAND SBATCH_OPTION...: prints the job's id
submit() {
  local command=(sbatch --parsable --job-name "onefile-rl-$1" --requeue --open-mode append
    --output "${out//%/%%}/logs/slurm-%j.out" "${@:3}" "${sbatch_options[@]}" --wrap "exec $2")
  if [[ $dry_run ]]; then
    echo "${command[*]@Q}" >&2 && echo "${1^^}"
  else
    "${command[@]}" | cut -d';' -f1
  fi
}

# One array for each part of the list. The offline runs wait for the datasets, and the report for all.
run_on_slurm() {
  local part first=1 id ids="" after_datasets="" wait_for
  local -A sizes=([collecting]=${#collecting[@]} [online]=${#online[@]} [offline]=${#offline[@]})
  for part in collecting online offline; do
    ((sizes[$part])) || continue
    [[ $part == offline ]] && wait_for=$after_datasets || wait_for=""
    id=$(submit $part "bash ${SELF@Q} --task ${task_file@Q} \$SLURM_ARRAY_TASK_ID" \
      --array "$first-$((first + sizes[$part] - 1))${workers:+%$workers}" ${wait_for:+"$wait_for"})
    [[ $part != collecting ]] || after_datasets=--dependency=afterany:$id
    echo "job $id: ${sizes[$part]} $part"
    first=$((first + sizes[$part])) ids+=:$id
  done
  id=$(submit report "bash ${SELF@Q} --conclude ${task_file@Q} ${python@Q}" --dependency "afterany$ids")
  echo "job $id: the report, and any failures, in $out/logs/slurm-$id.out"
}

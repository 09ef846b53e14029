# shellcheck shell=bash
# Turns benchmark.sh's options and a preset into tasks.
#
# A task is one line of quoted words: NAME PRODUCT NEEDED_FILE COMMAND...

row() { rows+=("$(printf '%q ' "$@")"); }

is_atari() { [[ $1 == *NoFrameskip* || $1 == ALE/* ]]; }

# A fork takes the rows of the script whose own flag it has.
algorithm_of() {
  local pair
  for pair in cql_n_actions:cql_jax segment_length:rank_bc_jax num_minibatches:ppo_atari_jax burn_in:sac_rnn_jax; do
    if grep -q "^    ${pair%:*}:" "$1"; then echo "${pair#*:}" && return; fi
  done
  echo sac_jax
}

# The values in the extra flags of the one that is named, in either spelling.
extra_value() {
  local i
  for i in "${!extra[@]}"; do
    case ${extra[i]//_/-} in
      "$1") echo "${extra[i + 1]-}" ;;
      "$1"=*) echo "${extra[i]#*=}" ;;
    esac
  done
}

# add_task LIST NAME PRODUCT NEEDED_FILE COMMAND...
add_task() {
  local -n list=$1
  local line
  line=$(printf '%q ' "${@:2}")
  [[ ${planned[$2]-$line} == "$line" ]] || refuse "two different runs would be named $2: rename a script"
  [[ ${planned[$2]-} ]] || list+=("$line")
  planned[$2]=$line
}

# Plans the SAC run that logs an env's dataset, and sets $dataset to its file.
add_dataset() {
  local length=${steps:-$dataset_steps} kwargs name
  kwargs=$(extra_value --env-kwargs)
  name=${1//[\/:]/-}__$length${kwargs:+__$(cksum <<<"$kwargs" | cut -d' ' -f1)}
  dataset=$out/datasets/$name.npz
  add_task collecting "dataset__$name" "$dataset" "" "$python" "$ROOT/sac_jax.py" --env-id "$1" \
    ${kwargs:+--env-kwargs "$kwargs"} --total-timesteps "$length" --buffer-size "$length" \
    --exp-name dataset --eval-episodes 0 \
    --save-dataset "$dataset" --run-dir "$out/datasets/$name"
}

# add_runs PATH NAME ENV ROW...
add_runs() {
  local path=$1 name=$2 env=$3 key=$4 length=$6 kind=online dataset="" own_seeds seed run flags
  read -ra own_seeds <<<"${seeds[*]:-$7}"
  shift 7
  used[$env]=1
  [[ $key != *:* ]] || name+=-${key#*:}
  flags=(--total-timesteps "${steps:-$length}")
  if [[ $key == cql_jax* || $key == rank_bc_jax* ]]; then
    kind=offline
    [[ $(extra_value --dataset) ]] || add_dataset "$env"
    flags=(--total-updates "${updates:-$length}" ${dataset:+--dataset "$dataset"})
  elif [[ $(extra_value --dataset) ]]; then
    refuse "$name takes no --dataset: choose offline --scripts"
  fi
  for seed in "${own_seeds[@]}"; do
    run=${env}__$name${suffix}__$seed
    run=${run//[\/:]/-}
    add_task $kind "$run" "$out/runs/$run/result.json" "$dataset" "$python" "$path" \
      --env-id "$env" --seed "$seed" --exp-name "$name$suffix" "${flags[@]}" "$@" "${extra[@]}" \
      --run-dir "$out/runs/$run"
  done
}

plan_script() {
  local path=$1 name algorithm line env own=() words=() found
  [[ -f $path ]] || path=$ROOT/${1%.py}.py
  [[ -f $path ]] || refuse "no script $1: give a path, or one of ${OURS[*]}"
  path=$(realpath -- "$path") name=$(basename "$path" .py) algorithm=$(algorithm_of "$path")
  if [[ -f $ROOT/$name.py && $path != "$ROOT/$name.py" ]]; then  # a fork that kept our file's name
    name=$(basename "$(dirname "$path")")-$name
  fi
  for line in "${rows[@]}"; do
    [[ $line != "$algorithm"[\ :]* ]] || own+=("$line")
  done
  for env in "${envs[@]:-}"; do
    found=""
    for line in "${own[@]}"; do
      eval "words=($line)"
      [[ $env && $env != "${words[1]}" ]] || { add_runs "$path" "$name" "${words[1]}" "${words[@]}"; found=1; }
    done
    eval "words=(${own[0]})"  # an env that the preset lacks gets the script's first row
    if [[ ! $found && $(is_atari "$env" && echo 1) == $(is_atari "${words[1]}" && echo 1) ]]; then
      add_runs "$path" "$name" "$env" "${words[@]}"
    fi
  done
}

plan() {
  rows=() collecting=() online=() offline=()
  declare -gA planned=() used=()
  "preset_$preset"
  for script in "${scripts[@]}"; do plan_script "$script"; done
  tasks=("${collecting[@]}" "${online[@]}" "${offline[@]}")
  for env in "${envs[@]}"; do
    [[ ${used[$env]-} ]] || refuse "none of these scripts trains on $env: only PPO takes Atari ids, and it takes no other"
  done
}

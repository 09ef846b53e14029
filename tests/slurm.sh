#!/usr/bin/env bash
# Runs the quick preset on a private one-node Slurm on loopback. It cancels everything half-way,
# submits again and requeues one task. Needs: apt install slurmctld slurmd slurm-client munge
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
home=$(mktemp -d)
out=$home/out
export SLURM_CONF=$home/slurm.conf PATH=$PATH:/usr/sbin

fail() {
  echo "FAILED: $*. The logs are in $home" >&2
  exit 1
}

await() {
  local deadline=$((SECONDS + 1200))
  until "$@"; do
    ((SECONDS < deadline)) || fail "timed out on: $*"
    sleep 1
  done
}

start_slurm() {
  chmod 755 "$home"
  mkdir "$home/state" "$home/spool"
  mungekey --create --keyfile "$home/key"
  munged --foreground --key-file "$home/key" --socket "$home/munge" --pid-file "$home/munged.pid" \
    --seed-file "$home/seed" 2>"$home/munged.log" &
  await test -S "$home/munge"
  cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthInfo=socket=$home/munge,cred_expire=10
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=2,batch_sched_delay=0
MpiDefault=none
MailProg=/bin/true
$(slurmd -C | head -n 1) NodeAddr=127.0.0.1
PartitionName=all Nodes=ALL Default=YES
END
  slurmctld -D 2>"$home/slurmctld.log" &
  slurmd -D 2>"$home/slurmd.log" &
  await is_idle
}

stop_slurm() {
  timeout 10 scancel --user "$(id -un)" || true
  jobs -p | xargs -r kill
  wait
}

is_idle() { [[ $(sinfo --noheader --format %t 2>/dev/null) == idle && ! $(squeue --noheader) ]]; }
results() { find "$out/runs" -name result.json -printf '%p %T@\n' | sort; }
half_done() { (($(results | wc -l) >= 6)); }
submit() { "$root/benchmark.sh" --preset quick --slurm --out "$out"; }

trap stop_slurm EXIT
start_slurm

submit
await half_done
scancel --user "$(id -un)"
await is_idle
finished=$(results)

submitted=$(submit)
echo "$submitted"
victim=$out/logs/Pendulum-v1__cql_jax__2.log
await grep -qs "^step 500" "$victim"
slurm_log=$(grep -l "started  Pendulum-v1__cql_jax__2" "$out"/logs/slurm-*.out)
job=$(basename "$slurm_log" .out | cut -d- -f2)
scontrol requeue "$(scontrol show job "$job" --oneliner | sed -nE "s/^JobId=$job ArrayJobId=([0-9]+) ArrayTaskId=([0-9]+) .*/\1_\2/p")"
await is_idle

[[ $(results | wc -l) == 12 ]] || fail "not all twelve runs finished"
[[ ! $(comm -23 <(echo "$finished") <(results)) ]] || fail "a finished run was redone"
[[ $(grep -c ^started "$slurm_log") == 2 ]] || fail "the task was not requeued"
grep -q ^Resuming "$victim" || fail "the requeued task did not resume"
[[ $(grep -cE '(steps|updates) \| 2 \|' "$out/report/report.md") == 6 ]] || fail "the report lacks runs"
! grep -q FAILED "${submitted##* in }" || fail "the last job lists a failure"
cat "$out/report/report.md"
echo "Passed. The logs are in $home"

"""What benchmark.sh trains, and how: on this machine or on Slurm."""

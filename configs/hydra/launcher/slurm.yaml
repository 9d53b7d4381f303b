# -m hydra/launcher=slurm hydra.launcher.partition=... needs the `slurm` extra.
defaults:
  - submitit_slurm

# One task a job: the job starts a rank for each of its GPUs.
nodes: 1
tasks_per_node: 1
gpus_per_node: 1
cpus_per_task: 8
mem_gb: 32
timeout_min: 240
max_num_timeout: 20  # how often a job that runs out of time is requeued and continued

# A graphrl run, format version 1.
env: graphrl.tasks:FlexibleJobShop
env_args:
  jobs: 2
  machines: 2
validation_args: {}
algorithm:
  name: imitation
  frames_per_batch: 8
  lr: 0.01
  anneal_lr: true
  gamma: 1.0
  max_grad_norm: 1.0
  shared_groups: true
  rollout: null
  expert: graphrl.tasks.flexible_job_shop.rule:most_work_ends_first
  dagger: false
  samples: null
  minibatch_size: 128
  epochs: 1
  memory: false
encoder:
  hidden: 4
  depth: 1
  conv: sage
  reverse: false
frames: 8
seed: 0
num_envs: 2
validations: 0
validation_episodes: 16
validation_steps: null
device: cpu
logger: csv
workers: 0
backend: process
seconds: null
best: return
normalize: null
progress: true
learners: 1
checks: true
init: null
fixed: null
instances: null
validation_instances: null

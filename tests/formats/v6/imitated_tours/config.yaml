# A graphrl run, format version 3.
env: graphrl.tasks:TSP
env_args:
  cities: 50
validation_args:
  cities:
  - 50
  - 200
algorithm:
  name: imitation
  frames_per_batch: 8
  lr: 0.002
  anneal_lr: true
  gamma: 1.0
  max_grad_norm: 1.0
  shared_groups: true
  rollout: null
  expert: graphrl.tasks:tour_expert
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
  whole: null
  derived: []
frames: 8
seed: 0
num_envs: 2
validations: 0
validation_episodes: 64
validation_steps: null
held_out: 0.2
device: cpu
logger: csv
workers: 0
backend: process
seconds: null
patience: null
best: return
normalize: false
progress: true
learners: 1
checks: true
init: null
fixed: null
instances: graphrl.tasks:solved_tours
validation_instances: null

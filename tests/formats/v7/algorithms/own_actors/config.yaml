# A graphrl run, format version 4.
env: tests.formats.every_algorithm:Teams
env_args:
  continuous: false
validation_args: {}
algorithm:
  name: tests.formats.every_algorithm:OwnActors
  frames_per_batch: 8
  lr: 0.01
  anneal_lr: true
  gamma: 0.99
  max_grad_norm: 1.0
  shared_groups: true
encoder:
  hidden: 4
  depth: 1
  conv: balanced
  reverse: true
  whole: mean
  derived:
  - differences
  - distances
  - pairs
  - polar
  - relative
  - shape
frames: 16
seed: 0
num_envs: 2
validations: 0
validation_episodes: 16
validation_steps: null
held_out: 0.2
device: cpu
logger: csv
workers: 0
backend: process
seconds: null
patience: null
best: return
normalize: null
progress: false
learners: 1
checks: true
self_play: false
init: null
fixed: null
instances: null
validation_instances: null

# A graphrl run, format version 4.
env: tests.formats.every_algorithm:Teams
env_args:
  continuous: false
validation_args: {}
algorithm:
  name: ppo
  frames_per_batch: 8
  lr: 0.01
  anneal_lr: true
  gamma: 0.99
  max_grad_norm: 1.0
  shared_groups: true
  minibatch_size: 128
  epochs: 2
  lmbda: 0.8
  clip_epsilon: 0.2
  entropy_coeff: 0.01
  critic_coeff: 0.5
  centralized: true
  pooling: mean
  shared_critic: true
  recenter: true
  memory: false
  critic_only: []
  limits: null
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
fixed:
  hens: random
instances: null
validation_instances: null

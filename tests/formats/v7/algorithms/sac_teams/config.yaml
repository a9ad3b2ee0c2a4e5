# A graphrl run, format version 4.
env: tests.formats.every_algorithm:Teams
env_args:
  continuous: true
validation_args: {}
algorithm:
  name: sac
  frames_per_batch: 8
  lr: 0.01
  anneal_lr: true
  gamma: 0.99
  max_grad_norm: 1.0
  shared_groups: true
  minibatch_size: 64
  updates: 2
  buffer_size: 64
  warmup_frames: 0
  n_steps: 1
  tau: 0.02
  prioritized: false
  alpha_init: 0.1
  target_entropy_weight: 0.3
  critic_only:
  - secret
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

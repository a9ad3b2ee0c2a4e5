# Weighted max cut: flip one node a step, and keep the best cut seen.
env: graphrl.tasks:MaxCut
env_args: {nodes: [30, 50]}
validation_args: {nodes: 100}
algorithm:
  name: dqn
  frames_per_batch: 1024
  minibatch_size: 64
  updates: 24
  buffer_size: 50_000
  warmup_frames: 2000
  n_steps: 4
  lr: 2.0e-3
  gamma: 0.95
  tau: 0.02
  eps_end: 0.02
  eps_fraction: 0.15
encoder: {hidden: 32, depth: 1, conv: sage, reverse: false, whole: null, derived: []}
normalize: false  # its features and rewards are scaled by hand, which trains a little better
frames: 300_000
num_envs: 32
validations: 10
validation_episodes: 64

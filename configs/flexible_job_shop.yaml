# Flexible job shop: choose an operation, and then its machine.
env: graphrl.tasks:FlexibleJobShop
env_args: {jobs: [8, 16], machines: [4, 12]}
validation_args: {jobs: [10, 20], machines: [4, 15]}
algorithm:
  name: ppo
  frames_per_batch: 4096
  minibatch_size: 256
  epochs: 1
  lr: 1.5e-3
  gamma: 1.0
  lmbda: 0.9
  entropy_coeff: 0.003
encoder: {hidden: 32, depth: 2, conv: sage, reverse: false, whole: null, derived: []}
normalize: false  # the env scales its own features
seconds: 1140
num_envs: 128
validations: 8
validation_episodes: 64

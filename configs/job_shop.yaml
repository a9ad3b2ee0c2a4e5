# Job shop scheduling: settle each conflict on a machine.
env: graphrl.tasks:JobShop
env_args: {jobs: [8, 14], machines: [8, 14]}
validation_args: {jobs: 15, machines: 15}
algorithm:
  name: ppo
  frames_per_batch: 4096
  minibatch_size: 256
  epochs: 1
  lr: 1.5e-3
  gamma: 1.0
  lmbda: 0.9
  entropy_coeff: 0.04  # with much less, sampled schedules are too alike
encoder: {hidden: 32, depth: 2, conv: sage, reverse: false, whole: null, derived: []}
normalize: false  # the env scales its own features
frames: 4_000_000
num_envs: 256
validations: 6
validation_episodes: 64

# Traffic lights on the SUMO simulator (needs the sumo extra).
env: graphrl.integrations.traffic:Traffic
env_args: {scenario: cologne8}
algorithm:
  name: ppo
  frames_per_batch: 1024
  minibatch_size: 128
  epochs: 4
  lr: 2.0e-3
  gamma: 0.95
  lmbda: 0.8
  entropy_coeff: 0.003
  centralized: false
encoder: {hidden: 32, depth: 2, conv: sage, reverse: false, whole: null, derived: []}
normalize: false  # the env scales its own features
frames: 120_000
num_envs: 8
validations: 6
validation_episodes: 2

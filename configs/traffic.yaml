# Traffic lights on the SUMO simulator (needs the sumo extra).
env: graphrl.integrations.traffic:Traffic
env_args: {scenario: [cologne1, cologne3, cologne8, arterial4x4]}
algorithm:
  name: ppo
  frames_per_batch: 512
  minibatch_size: 64
  epochs: 3
  lr: 2.0e-3
  gamma: 0.95
  lmbda: 0.7
  entropy_coeff: 0.003
  centralized: false
encoder: {hidden: 32, depth: 2}
normalize: false  # the env scales its own features
frames: 90_000
num_envs: 8
validations: 1
validation_episodes: 4

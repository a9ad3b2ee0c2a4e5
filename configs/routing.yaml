# Packets pick their next link on a congested network.
env: graphrl.tasks:Routing
env_args: {routers: [30, 50]}
validation_args: {routers: 50}
algorithm:
  name: ppo
  frames_per_batch: 1024
  minibatch_size: 128
  epochs: 2
  lr: 3.0e-3
  gamma: 0.95
  lmbda: 0.7
  entropy_coeff: 0.003
  centralized: false
encoder: {hidden: 32, depth: 2, reverse: true}
frames: 80_000
num_envs: 32
validations: 2
validation_episodes: 16

# Robots steer to their goals without touching, on a radius graph.
env: graphrl.tasks:Swarm
env_args: {robots: 10}
validation_args: {robots: 30}
algorithm:
  name: ppo
  frames_per_batch: 1024
  minibatch_size: 128
  epochs: 4
  lr: 2.0e-3
  gamma: 0.95
  lmbda: 0.9
  entropy_coeff: 0.001
  centralized: false
encoder: {hidden: 64, depth: 2}
frames: 300_000
num_envs: 32
validations: 6
validation_episodes: 8

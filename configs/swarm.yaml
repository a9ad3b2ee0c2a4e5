# Robots steer to their goals without touching, on a radius graph.
env: graphrl.tasks:Swarm
env_args: {robots: 30}
algorithm:
  name: ppo
  frames_per_batch: 512
  minibatch_size: 64
  epochs: 2
  lr: 2.0e-3
  gamma: 0.95
  lmbda: 0.9
  entropy_coeff: 0.001
  centralized: false
encoder: {hidden: 48, depth: 2, conv: gin}
frames: 300_000
num_envs: 16
validations: 3
validation_episodes: 16

# VMAS agents reach their goals without colliding (needs the vmas extra).
env: graphrl.integrations.vmas:navigation
env_args: {agents: 4}
algorithm:
  name: ppo
  frames_per_batch: 4096
  minibatch_size: 256
  epochs: 4
  lr: 2.0e-3
  gamma: 0.95
  lmbda: 0.9
  entropy_coeff: 0.001
  centralized: false
encoder: {hidden: 64, depth: 2}
normalize: false  # the simulator's features are near 1 already, and train a little better raw
frames: 300_000
num_envs: 256
validations: 3
validation_episodes: 32

# VMAS agents reach their goals without colliding (needs the vmas extra).
env: graphrl.integrations.vmas:navigation
env_args: {agents: 8}
frames: 600_000
num_envs: 128
validations: 3

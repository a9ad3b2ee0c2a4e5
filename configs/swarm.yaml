# Robots steer to their goals without touching, on a radius graph.
env: graphrl.tasks:Swarm
env_args: {robots: 30}
frames: 300_000
validations: 3

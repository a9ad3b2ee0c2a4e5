# Packets pick their next link on a congested network.
env: graphrl.tasks:Routing
env_args: {routers: [30, 50], toll: true}
validation_args: {routers: 50}
frames: 60_000
validations: 2

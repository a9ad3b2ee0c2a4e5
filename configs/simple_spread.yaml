# MPE agents cover landmarks (needs the pettingzoo extra).
env: graphrl.integrations.mpe:simple_spread
env_args: {agents: 3}
frames: 120_000

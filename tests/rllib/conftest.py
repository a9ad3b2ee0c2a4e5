import os

# Only the tests' own Ray on loopback may run. With this, RLlib cannot start another.
os.environ.update(RAY_ENABLE_AUTO_CONNECT="0", RAY_USAGE_STATS_ENABLED="0")

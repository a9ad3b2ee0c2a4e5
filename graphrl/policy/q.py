# FORWARD
from graphrl.policy.values import ContinuousQ as ContinuousQ
from graphrl.policy.values import GraphQ as GraphQ
from graphrl.policy.values import MonotonicMixer as MonotonicMixer
from graphrl.policy.values import QActor as QActor

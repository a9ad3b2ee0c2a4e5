# FORWARD
from graphrl.policy.values import GraphCritic as GraphCritic

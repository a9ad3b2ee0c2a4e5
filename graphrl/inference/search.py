# FORWARD
from graphrl.inference.solving import BestEpisode as BestEpisode

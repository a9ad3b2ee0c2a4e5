# FORWARD
from graphrl.envs.protocol import HasBaseline as HasBaseline
from graphrl.envs.protocol import HasInnerEnv as HasInnerEnv
from graphrl.envs.protocol import HasPositions as HasPositions
from graphrl.envs.protocol import Instance as Instance
from graphrl.envs.protocol import Problem as Problem
from graphrl.envs.protocol import Solution as Solution
from graphrl.envs.protocol import has_solutions as has_solutions
from graphrl.envs.protocol import objective_of as objective_of
from graphrl.envs.protocol import rebuilds as rebuilds

"""What an env's author declares and returns, and the base classes that an env may add.

Nothing is looked up by name alone, so an env without those classes may use their names freely.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, SupportsFloat, TypeGuard

import numpy as np
from tensordict import TensorDictBase
from torchrl.data import TensorSpec

if TYPE_CHECKING:  # Matplotlib is optional
    from matplotlib.axes import Axes

Instance = Any
"""The problem that an episode starts from, in whatever form its env's author likes."""
Solution = Any
"""An answer to an instance, in values that JSON holds."""


class Problem(abc.ABC):
    """For an env that takes instances, and reads them from files.

    With ``read_instance`` alone, it takes files wherever instances go. With ``current_solution``
    and ``check_solution`` too, :func:`solve` and ``graphrl eval DIR FILE...`` give checked
    solutions. ``index`` is an episode's place in a ``BatchedGraphEnv``, and 0 in a ``GraphEnv``.

    Attributes:
        minimize: whether a lower objective is better. With None, a search reads that from how the
            objective goes with the return of its episodes.
        random_starts: samples differ by where the env starts them, so the policy stays greedy.

    Examples:
        >>> class Largest(gr.GraphEnv, gr.Problem):
        ...     def __init__(self):
        ...         super().__init__(gr.GraphSpec(nodes={"x": 1}), action=gr.SelectNode())
        ...     def read_instance(self, path):
        ...         return [float(word) for word in path.read_text().split()]
        ...     def new_episode(self, instance=None):
        ...         self.x = self.rng.random(5) if instance is None else instance
        ...     def observe(self):
        ...         return gr.Observation({"x": self.x, "edge_index": []})
        ...     def act(self, action):
        ...         self.chosen = action
        ...         return gr.Outcome(self.x[action], terminated=True)
        ...     def current_solution(self, index):
        ...         return self.chosen
        ...     def check_solution(self, instance, solution):
        ...         return instance[solution]
        >>> found = gr.solve(gr.RandomPolicy(Largest()), Largest, [3, 9, 1], samples=32)
        >>> found.solution, found.objective
        (1, 9)
    """

    minimize: ClassVar[bool | None] = None
    random_starts: ClassVar[bool] = False

    @abc.abstractmethod
    def read_instance(self, path: Path) -> Instance:
        """The instance in a file. Parameters ``columns`` and ``format`` get those flags' values."""

    def read_instances(self, path: Path, **options: Any) -> Mapping[str, Instance]:
        """All instances in a file, by name, for ``instances`` and ``graphrl eval``.

        By default that is the one of ``read_instance``, which gets the ``options``.
        """
        return {"1": self.read_instance(path, **options)}

    def current_solution(self, index: int) -> Solution:
        """A copy of the solution of an episode that has just ended, in values that JSON holds."""
        raise NotImplementedError(f"{type(self).__name__} has no current_solution.")

    def check_solution(self, instance: Instance, solution: Solution) -> float:
        """The objective of a solution. Raise a ``ValueError`` if it is not feasible."""
        raise NotImplementedError(f"{type(self).__name__} has no check_solution.")

    def baseline_solution(self, instance: Instance, samples: int | None, seed: int) -> Solution:
        """The solution of a method that does not learn, or None if there is none.

        ``samples`` and ``seed`` are those of :func:`solve`, for a method that makes random tries.
        """
        return None

    def draw_solution(self, instance: Instance, solution: Solution, axes: Axes) -> None:
        """Draw a solution on Matplotlib axes, for ``--render``."""
        raise NotImplementedError(f"{type(self).__name__} has no draw_solution.")

    def episode_cost(self, index: int, episode_return: float) -> Any:
        """The sort key of an episode that has just ended. A search keeps that with the lowest.

        Without this, it goes by the objective if ``minimize`` is set, and else by the return.
        """
        return -episode_return

    def partial_instance(
        self, instance: Instance, solution: Solution, rng: np.random.Generator
    ) -> Instance:
        """An instance whose episodes keep a random part of ``solution``, and decide the rest.

        With this, a search for some ``seconds`` goes on from its best solution and does not start
        anew. The solution, and any ``episode_cost``, of such an episode must be those of the whole.
        Where a part can stand alone, :meth:`cut_part` is faster.
        """
        raise NotImplementedError(f"{type(self).__name__} has no partial_instance.")

    def cut_part(
        self, instance: Instance, solution: Solution, rng: np.random.Generator
    ) -> tuple[Instance, Solution]:
        """A random part of ``solution`` as a small instance, and the solution that it has now.

        A search rebuilds such parts, and imitation learns from them too. What a part's objective
        gains, that of the whole must gain. Do not change ``solution``.
        """
        raise NotImplementedError(f"{type(self).__name__} has no cut_part.")

    def paste_part(
        self, instance: Instance, solution: Solution, part: Instance, part_solution: Solution
    ) -> Solution:
        """``solution`` with a new solution of a part from :meth:`cut_part` in place of the old.

        Other parts may have been pasted since. If this one no longer fits, return None or anything
        that ``check_solution`` refuses.
        """
        raise NotImplementedError(f"{type(self).__name__} has cut_part, but no paste_part.")

    def improve_solution(
        self, instance: Instance, solution: Solution, rng: np.random.Generator
    ) -> Solution:
        """A local search, which may change ``solution``. A timed search calls it, on parts too."""
        raise NotImplementedError(f"{type(self).__name__} has no improve_solution.")

    def action_towards(self, index: int, solution: Solution) -> Any:
        """The next action that builds ``solution``, for ``Imitation(solutions=...)``.

        It is in the form that ``GraphEnv.act`` gets, so a selection is a row of this episode's
        own graph.
        """
        raise NotImplementedError(f"{type(self).__name__} has no action_towards.")

    def instance_size(self, instance: Instance) -> int | None:
        """About how many nodes or edges an episode holds, which limits how many run at once.

        0 says that there is nothing to decide: no episode is played, and the solution is the
        baseline's.
        """
        return None


def overrides(env: object, *hooks: str) -> bool:
    """Whether it is a ``Problem`` that has one of these methods of its own."""
    return isinstance(env, Problem) and any(
        getattr(type(env), hook) is not getattr(Problem, hook) for hook in hooks
    )


def has_solutions(env: object) -> TypeGuard[Problem]:
    return overrides(env, "current_solution", "check_solution")


def objective_of(problem: Problem, instance: Instance, solution: Solution) -> float:
    """What ``check_solution`` gives, whose name could suggest that it only says yes or no."""
    objective = problem.check_solution(instance, solution)
    if isinstance(objective, bool | np.bool_) or not isinstance(objective, SupportsFloat):
        raise TypeError(
            f"{type(problem).__name__}.check_solution must return the solution's objective, and "
            f"raise a ValueError if it is not feasible. It returned {objective!r:.60}."
        )
    if math.isnan(objective):
        raise ValueError("The objective is NaN.")
    return objective


def part_of(
    problem: Problem, instance: Instance, solution: Solution, rng: np.random.Generator
) -> tuple[Instance, Solution]:
    """What ``cut_part`` gives."""
    pair = problem.cut_part(instance, solution, rng)
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(
            f"{type(problem).__name__}.cut_part must return a part and its solution, got "
            f"{pair!r:.60}."
        )
    return pair[0], pair[1]


class HasBaseline(abc.ABC):
    """For an env with a hand-written policy, which ``graphrl eval`` shows beside the run's.

    Examples:
        >>> import torch
        >>> from graphrl.tasks import VertexCover
        >>> class FirstNode(VertexCover, gr.HasBaseline):
        ...     @staticmethod
        ...     def baseline(tensordict):
        ...         return tensordict.set("action", torch.zeros(tensordict.shape).long())
        >>> FirstNode().rollout(2, FirstNode.baseline)["action"]
        tensor([[0, 0]])
    """

    @staticmethod
    @abc.abstractmethod
    def baseline(tensordict: TensorDictBase) -> TensorDictBase:
        """Write the actions into a batch of steps, and return it."""


class HasPositions(abc.ABC):
    """For an env whose nodes have places, which ``graphrl eval --render`` films them in.

    Examples:
        >>> class Robots(gr.GraphEnv, gr.HasPositions):
        ...     def node_positions(self):
        ...         return self.places  # [nodes, 2]
    """

    @abc.abstractmethod
    def node_positions(self) -> np.ndarray | dict[str, np.ndarray]:
        """The ``positions`` of :func:`draw` for the latest graph, or for the first of a batch."""


class HasInnerEnv(abc.ABC):
    """For an env that wraps another. :func:`vectorize` then refuses copies that share it.

    Examples:
        >>> class Wrapper(gr.GraphEnv, gr.HasInnerEnv):
        ...     def inner_env(self):
        ...         return self.simulator
    """

    @abc.abstractmethod
    def inner_env(self) -> object:
        """The wrapped env."""


@dataclass(frozen=True)
class Agents:
    """A group of agents with the same kind of observation and action.

    Args:
        action: what one agent does: a TorchRL spec, ``SelectNode``, ``SelectEdge`` or a dict,
            list or tuple of these and of ``After``.
        capacity: the most agents that are present at once.
        node_type: in a heterogeneous graph, the type of node that the agents sit on.
        observation: the width or spec of each agent's own features, or a dict of these by name.
        reward: ``"individual"`` for a reward by id, ``"team"`` for one number that all share.
        private: an agent may learn of other nodes only along the edges that lead to it. The default
            encoder then has no reverse messages, and derives nothing from the whole graph.

    Examples:
        Up to eight cars, each of which picks a road out of its node and sees its own fuel:

        >>> cars = gr.Agents(gr.SelectEdge(), capacity=8, observation={"fuel": 1})
    """

    action: Any
    capacity: int
    _: KW_ONLY
    node_type: str | None = None
    observation: int | TensorSpec | Mapping[str, Any] | None = None
    reward: Literal["individual", "team"] = "individual"
    private: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.capacity, int) or self.capacity < 1:
            raise ValueError(f"capacity must be a positive int, got {self.capacity!r}.")
        if self.reward not in ("individual", "team"):
            raise ValueError(f"reward must be 'individual' or 'team', got {self.reward!r}.")


@dataclass
class Observation:
    """What ``observe`` returns. With several groups, all that is by id is nested by group.

    Args:
        graph: a dict of arrays, tensors or lists, a PyG ``Data`` or ``HeteroData``, or a NetworkX
            graph. In a ``GraphEnv``, None stands for an empty graph once the episode has
            terminated.
        agents: the node of each present agent, by id: its row, or its label in a NetworkX graph.
        features: each agent's own features, by id; a dict for each if a dict was declared.
        action_mask: which values of a categorical action are legal: by id in a group, and by
            part in a dict action. For an optional selection it is one flag: whether passing is
            legal. What is left out is legal.
        extras: the values of the env's ``extras``, by name.
        acting: the set of ids whose turn it is; by default all. The others wait: they take no
            action, but may be rewarded or ended.

    Examples:
        Three nodes with two features each, the edges 0 to 1 and 1 to 2, and one agent on node 2:

        >>> graph = {"x": [[0, 1], [1, 1], [2, 0]], "edge_index": [[0, 1], [1, 2]]}
        >>> observation = gr.Observation(graph, agents={"ada": 2})
    """

    graph: Any
    agents: Mapping[Any, Any] | None = None
    _: KW_ONLY
    features: Mapping[Any, Any] | None = None
    action_mask: Any = None
    extras: Mapping[str, Any] | None = None
    acting: Any = None


@dataclass
class Outcome:
    """What ``act`` returns. With several groups, all that is by id is nested by group.

    Args:
        reward: a number for a single agent or a team, else by id. A missing reward is 0.
        terminated: True ends the episode; a set of ids ends those agents.
        truncated: the same for an end that says nothing of the future, such as a time limit.
            A truncated agent must be in the next observation, where its value is read.
        duration: the time that the step took, if that varies. What follows it is discounted by
            ``gamma ** duration``, for all agents. None counts as 1.
        costs: by name, what the step adds to the episode's total of each cost. ``PPO(limits=)``
            keeps those within bounds.

    Examples:
        >>> single = gr.Outcome(reward=1.0, terminated=True)
        >>> by_agent = gr.Outcome(reward={"ada": 1.0, "bo": -0.5}, terminated={"ada"})
    """

    reward: Any = None
    terminated: Any = False
    truncated: Any = False
    _: KW_ONLY
    duration: Any = None
    costs: Mapping[str, Any] | None = None

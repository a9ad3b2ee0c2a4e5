"""Self-play on tictactoe, and predators against fixed prey."""

from __future__ import annotations

from functools import cache
from itertools import permutations

import pettingzoo
from mpe2 import simple_tag_v4
from tensordict.nn import TensorDictModuleBase

import graphrl as gr
from benchmarks.graphs import BARE
from benchmarks.results.experiment import SEED, Experiment, Table, Trial

GAMES = 1000
Board = tuple[int, ...]
LINES = [range(0, 9, 4), range(2, 7, 2), *(range(n, 9, 3) for n in range(3))]
LINES += [range(n, n + 3) for n in (0, 3, 6)]


def tictactoe() -> gr.GraphEnv:
    return gr.from_pettingzoo(pettingzoo.make("aec", "classic/tictactoe_v3"), edges=[])


def self_play(trial: Trial) -> Table:
    run = gr.train(tictactoe, self_play=True, seconds=180, seed=trial.seed)
    trial.note_time("self-play", run)
    table = {}
    for name, (lost, games) in against_minimax(run.policy).items():
        fixed = {"player_2" if name == "moving first" else "player_1": "random"}
        returns = gr.evaluate(run.policy, tictactoe, episodes=GAMES, seed=SEED, fixed=fixed).returns
        endings = {"wins, %": 1, "draws, %": 0, "losses, %": -1}
        table[name] = {title: 100 * returns.count(end) / GAMES for title, end in endings.items()}
        table[name] |= {"games against minimax": games, "of them lost": lost}
    return table


@cache
def value(board: Board) -> int:
    """For the player to move, whose marks are 1, if both play perfectly."""
    if any(all(board[cell] == -1 for cell in line) for line in LINES):
        return -1
    return max((-value(after(board, cell)) for cell in range(9) if not board[cell]), default=0)


def after(board: Board, cell: int) -> Board:
    """As the other player sees it."""
    return tuple(-1 if place == cell else -mark for place, mark in enumerate(board))


def against_minimax(policy: TensorDictModuleBase) -> dict[str, tuple[int, int]]:
    """From each seat, the games that it loses among all that a perfect player could choose."""
    env = tictactoe()
    control, bare = gr.Controller(policy, env), env.inner_env()

    def losses(moves: list[int], board: Board, seat: int) -> list[bool]:
        bare.reset()
        for move in moves:
            bare.step(move)
        if any(bare.terminations.values()):
            return [bare.rewards[bare.possible_agents[seat]] < 0]
        if len(moves) % 2 == seat:
            cells = [int(control(bare.last()[0], {}))]
        else:
            cells = [
                c for c in range(9) if not board[c] and -value(after(board, c)) == value(board)
            ]
        return [lost for cell in cells for lost in losses([*moves, cell], after(board, cell), seat)]

    games = {"moving first": losses([], (0,) * 9, 0), "moving second": losses([], (0,) * 9, 1)}
    return {name: (sum(lost), len(lost)) for name, lost in games.items()}


def tag() -> gr.GraphEnv:
    bare = simple_tag_v4.parallel_env()
    predators, prey = bare.possible_agents[:3], bare.possible_agents[3:]
    edges = list(permutations(predators, 2)) + [(prey[0], predator) for predator in predators]
    return gr.from_pettingzoo(bare, edges, groups={"predators": predators, "prey": prey})


def hunt(trial: Trial) -> Table:
    """The prey first learns to flee from random predators, and is then fixed."""
    algorithm = gr.PPO(lr=2e-3, gamma=0.9, lmbda=0.95, epochs=4, minibatch_size=256)
    options = {"seed": trial.seed, "encoder": BARE | {"depth": 2}, "validations": 0}
    prey = gr.train(tag, algorithm, frames=40_000, fixed={"predators": "random"}, **options)
    run = gr.train(tag, algorithm, frames=100_000, fixed={"prey": prey}, **options)
    trial.note_time("the prey", prey)
    trial.note_time("the predators", run)

    def earned(**fixed: object) -> float:
        result = gr.evaluate(run.policy, tag, episodes=200, seed=SEED, fixed=fixed)
        return result.means()["predators/return"]

    preys = {"trained prey": prey, "random prey": "random"}
    return {
        "trained predators": {name: earned(prey=prey) for name, prey in preys.items()},
        "random predators": {
            name: earned(prey=prey, predators="random") for name, prey in preys.items()
        },
    }


EXPERIMENTS = {"tictactoe": Experiment(self_play), "simple_tag": Experiment(hunt)}

"""Small Python envs with the default settings."""

import time
from functools import partial

import gymnasium
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy

import graphrl as gr
from benchmarks.plain import others
from benchmarks.plain.tuned_on import Gather, Maze, Tour
from benchmarks.timing import race, times
from graphrl.envs.adapter import BareStep
from graphrl.training.clock import PARTS

FRAMES = 30_000


def stepping(device: str) -> None:
    """How many times as long as the envs' own code a step takes, with the checks and resets."""
    vector, envs = gr.vectorize(Gather, 16), [Gather() for _ in range(16)]
    state = vector.reset()
    action, moves = (
        vector.rand_action(state).select(("agents", "action")),
        dict.fromkeys(range(6), 1),
    )

    def through_vector() -> None:
        nonlocal state
        for _ in range(Gather.horizon):
            _, state = vector.step_and_maybe_reset(state.update(action))

    def alone() -> None:
        for env in envs:
            env.new_episode()
            env.observe()
            for _ in range(Gather.horizon):
                env.act(moves)
                env.observe()

    through_vector()
    race("150 steps of 16 Gather envs, their own code", times(10, alone), times(10, through_vector))


def control(device: str) -> None:
    for problem in (Maze, Gather):
        run = gr.train(problem, gr.PPO(frames_per_batch=256), frames=256, validations=0)
        in_torch, in_onnx = (gr.Controller(run.policy, runtime=name) for name in ("torch", "onnx"))
        env = problem()
        env.set_seed(0)
        env.new_episode()
        seen = env.observe()
        assert in_onnx(seen) == in_torch(seen)
        observed = in_onnx._reader.read(BareStep(seen, None, False, False, True)).observed
        bare = partial(in_onnx._runtime.session.run, None, in_onnx._runtime.inputs(observed, {}))
        calls, name = times(100, partial(in_onnx, seen)), f"100 calls on {problem.__name__}"
        race(f"{name}, ONNX against torch", calls, times(100, partial(in_torch, seen)))
        race(f"{name}, bare ONNX Runtime against the controller", times(100, bare), calls)


def _shares_of(run: gr.Run) -> str:
    return ", ".join(f"{run.metrics[f'time/{part}'][-1][1]:.0%} {part}" for part in PARTS)


def shares(device: str) -> None:
    for problem in (Gather, Tour):
        print(f"{problem.__name__}: {_shares_of(gr.train(problem, frames=FRAMES))}", flush=True)


def cart_pole(device: str) -> None:
    gr.train(others.cart_pole, gr.PPO(frames_per_batch=64), frames=64, validations=0)
    for seed in range(3):
        started = time.perf_counter()
        run = gr.train(others.cart_pole, frames=FRAMES, seed=seed)
        halfway = time.perf_counter()
        model = PPO("MlpPolicy", "CartPole-v1", seed=seed, device="cpu").learn(FRAMES)
        ours, theirs = halfway - started, time.perf_counter() - halfway
        returns = (
            gr.evaluate(run.policy, others.cart_pole, episodes=10, seed=1000).mean_return,
            evaluate_policy(model, gymnasium.make("CartPole-v1"), 10, warn=False)[0],
        )
        print(
            f"CartPole against Stable-Baselines3 {theirs / ours:7.2f}x  ({ours:.1f} s, "
            f"{theirs:.1f} s), returns {returns[0]:.0f} and {returns[1]:.0f}; {_shares_of(run)}",
            flush=True,
        )

"""An algorithm on the public interface gets all that ours get."""

import dataclasses
import json
import math
from pathlib import Path

import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.data import Bounded, Categorical, Unbounded
from torchrl.modules import ProbabilisticActor, TanhNormal

import graphrl as gr
from examples.a2c import A2C, A2CLearner
from graphrl.cli.main import main
from graphrl.tasks import VertexCover
from tests import puzzles
from tests.puzzles import Doors, PickNode, Visitors

TINY = {"frames": 32, "num_envs": 2, "encoder": {"hidden": 8, "depth": 1}, "validations": 0}


def train(algorithm, env=PickNode, **options):
    return gr.train(env, algorithm, **TINY | options)


def with_learner(**members):
    """A2C, with these members in its learner."""
    learner = type("Changed", (A2CLearner,), members)
    changed = type("Changed", (A2C,), {"make_learner": lambda *arguments: learner(*arguments)})
    return changed(frames_per_batch=16)


def assert_same_policy(first, second):
    torch.testing.assert_close(first.policy.state_dict(), second.policy.state_dict())


@pytest.mark.parametrize("env", [Visitors, puzzles.Paint])
def test_a2c_learns(env):
    assert puzzles.score(env, A2C(lr=0.01), 6144) > 0.9


def test_a_run_loads_without_its_class_and_resumes_with_no_other(tmp_path):
    run = train(A2C(frames_per_batch=16, shared_groups=False), Doors, out=tmp_path, validations=1)
    assert run.config["algorithm"]["name"] == "examples.a2c:A2C"
    assert {"validation/return", "train/pilots/entropy"} <= run.metrics.keys()
    for algorithm in (None, A2C):
        assert_same_policy(gr.load_run(tmp_path, algorithm=algorithm), run)
    with pytest.raises(ValueError, match=r"algorithm\.name=examples\.a2c:A2C"):
        train(gr.PPO(), Doors, out=tmp_path, resume=True)


def test_resuming_restores_each_optimiser_and_the_extra_state(tmp_path):
    learners = []

    def make_optimizers(self):
        learners.append(self)
        self.updates = 0
        # They overlap, so each must have its own names in the checkpoint.
        return [torch.optim.Adam(self.policy.parameters()), torch.optim.RMSprop(self.parameters())]

    def update(self, batch, progress):
        self.updates += 1
        A2CLearner.update(self, batch, progress)

    algorithm = with_learner(
        make_optimizers=make_optimizers,
        update=update,
        extra_state=lambda self: ({"updates": self.updates}, {}),
        load_extra_state=lambda self, values, tensors: vars(self).update(values),
    )
    for _ in range(2):
        train(algorithm, Visitors, out=tmp_path, resume=True)
    trained, resumed = learners
    assert resumed.updates == 2
    for old, new in zip(trained.optimizers, resumed.optimizers, strict=True):
        assert old.state
        torch.testing.assert_close(new.state_dict()["state"], old.state_dict()["state"])
    assert [own.param_groups[0]["lr"] for own in trained.optimizers] == [1e-3 / 2, 1e-2 / 2]
    run = train(algorithm, Visitors, out=tmp_path, resume=True, frames=48)
    assert [frames for frames, _ in run.metrics["train/grad_norm"]] == [16, 32, 48]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Remembering(A2C):
    def make_actor(self, networks, group):
        return networks.actor(group, memory=True)


def test_a_worker_collects_with_the_current_weights():
    assert puzzles.score(PickNode, Remembering(lr=0.01), 2048, workers=1) > 0.9


def test_the_commands_import_it_only_with_trust(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    algorithm = "algorithm={name: examples.a2c:A2C, frames_per_batch: 16, lmbda: 0.5}"
    for command in (
        ["train", "swarm", algorithm, "frames=16", "num_envs=2", "validations=0"],
        ["train", "--resume", "runs/swarm", "frames=32"],
    ):
        assert main(command) == 1
        assert "Pass --trust" in capsys.readouterr().err
        assert main([*command, "--trust"]) == 0
    capsys.readouterr()
    assert main(["eval", "runs/swarm", "--episodes=1", "--json"]) == 0  # it needs no algorithm
    assert json.loads(capsys.readouterr().out)["policy"]["length"] > 0
    run = gr.load_run("runs/swarm", algorithm=A2C)
    assert (run.frames, run.config["algorithm"]["lmbda"]) == (32, 0.5)
    for change, message in [
        ("algorithm.lamda=1", "Did you mean 'lmbda'"),
        ("algorithm.name=examples.a2c:A3C", "Did you mean 'A2C'"),
        ("algorithm.name=pathlib:Path", "subclass of gr.Algorithm"),
    ]:
        assert main(["train", "swarm", algorithm, change, "--trust", "--out=other"]) == 1
        assert message in capsys.readouterr().err
    assert not Path("other").exists()


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        (("selection", "categorical"), "has Bounded.* as its action.box, which is continuous"),
        (("selection", "continous"), "Did you mean 'continuous'"),
        ((), "must set action_kinds"),
    ],
)
def test_an_undeclared_kind_of_action_is_refused_before_any_write(kinds, message, tmp_path):
    algorithm = type("Narrow", (A2C,), {"action_kinds": kinds})()
    with pytest.raises((ValueError, TypeError), match=message):
        train(algorithm, puzzles.Mixed, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def forgotten_optimizer(self):
    self.third = torch.optim.Adam(self.parameters())
    return A2CLearner.make_optimizers(self)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"make_optimizers": forgotten_optimizer}, "would lack the optimiser 'third'"),
        (
            {
                "make_optimizers": lambda self: [
                    torch.optim.Adam(torch.nn.Linear(1, 1).parameters())
                ]
            },
            "no parameter of the learner",
        ),
        ({"update": lambda self, *_: {"loss": 1.0}}, "must return nothing"),
        ({"update": lambda self, *_: self.report(length=1)}, r"reports \['length'\]"),
        ({"update": lambda self, *_: self.descend(torch.zeros(()))}, "which of 2 optimisers"),
    ],
)
def test_a_mistake_that_would_lose_state_or_metrics_is_named(members, message):
    with pytest.raises((ValueError, TypeError), match=message):
        train(with_learner(**members))


class Lengthy(PickNode):
    def __init__(self):
        spec = gr.GraphSpec(nodes={"x": 1}, edges={"w": 1})
        gr.GraphEnv.__init__(self, spec, action=self.action, extras={"entropy": Unbounded((1,))})

    def observe(self):
        return gr.Observation(super().observe().graph, extras={"entropy": 7})


def test_an_extra_does_not_hide_a_metric_of_the_same_name():
    metrics = train(A2C(frames_per_batch=32), Lengthy).metrics
    assert metrics["train/extras/entropy"] == [(32, 7)]
    assert metrics["train/entropy"][0][1] < math.log(7)


class Subclassed(gr.GraphActor):
    pass


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hooked(gr.PPO):
    def make_actor(self, networks, group):
        actor = networks.actor(group)
        actor.network.heads["action"].out.register_forward_hook(lambda *call: -call[2])
        return actor


def test_an_actor_that_was_changed_needs_its_algorithm_and_trust(tmp_path, capsys):
    run = train(Hooked(frames_per_batch=32), VertexCover, out=tmp_path)
    with pytest.raises(ValueError, match=r"Hooked.* as algorithm="):
        gr.load_run(tmp_path)
    with pytest.raises(ValueError, match="Hooked, not PPO"):
        gr.load_run(tmp_path, algorithm=gr.PPO)
    assert_same_policy(gr.load_run(tmp_path, algorithm=Hooked), run)
    assert main(["eval", str(tmp_path), "--episodes=1"]) == 1
    assert "Pass --trust" in capsys.readouterr().err
    assert main(["eval", str(tmp_path), "--episodes=1", "--trust"]) == 0


class Blind(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = torch.nn.Parameter(torch.zeros(1))

    def forward(self, done):
        return self.mean.expand(done.shape), torch.full(done.shape, 0.3)


class Aim(PickNode):
    action = Bounded(-1, 1, (1,))

    def score(self, action):
        return -abs(action[0] - 0.5)


@pytest.mark.parametrize(
    ("base", "settings"), [(gr.PPO, {}), (gr.SAC, {"warmup_frames": 0, "alpha_init": 1e-3})]
)
def test_a_built_in_algorithm_trains_one_of_torchrls_actors(base, settings):
    def make_actor(self, networks, group):
        parameters = TensorDictModule(Blind(), ["done"], ["loc", "scale"])
        return ProbabilisticActor(
            parameters, ["loc", "scale"], distribution_class=TanhNormal, return_log_prob=True
        )

    algorithm = type("Stock", (base,), {"make_actor": make_actor})
    algorithm = algorithm(frames_per_batch=64, lr=0.03, **settings)
    run = train(algorithm, Aim, frames=640, num_envs=16, seed=1)  # at this rate, some seeds stall
    assert gr.evaluate(run.policy, Aim).mean_return > -0.25


def test_sac_trains_one_of_torchrls_discrete_actors():
    class Middle(PickNode):
        action = Categorical(3)

        def score(self, action):
            return action == 1

    class Logits(torch.nn.Linear):
        def forward(self, done):
            return super().forward(done.float())

    def make_actor(self, networks, group):
        logits = TensorDictModule(Logits(1, 3), ["done"], ["logits"])
        options = {"distribution_class": torch.distributions.Categorical}
        return ProbabilisticActor(logits, ["logits"], **options)

    algorithm = type("Stock", (gr.SAC,), {"make_actor": make_actor})
    run = train(algorithm(frames_per_batch=32, warmup_frames=0, lr=0.1), Middle, frames=96)
    assert gr.evaluate(run.policy, Middle).mean_return == 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Picky(gr.PPO):
    remembers: object = bool

    def make_actor(self, networks, group):
        return Subclassed(networks.env_schema, memory=self.remembers(group))


def test_a_subclass_with_its_own_actor_and_a_setting_that_is_code_needs_an_instance(tmp_path):
    run = train(Picky(frames_per_batch=32), out=tmp_path)
    with pytest.raises(ValueError, match="as algorithm="):
        gr.load_run(tmp_path)
    with pytest.raises(ValueError, match=r"algorithm\.remembers .* an instance of Picky"):
        gr.load_run(tmp_path, algorithm=Picky)
    assert_same_policy(gr.load_run(tmp_path, algorithm=Picky()), run)

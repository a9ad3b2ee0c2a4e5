"""A team's value must pass through steps on which it has no agent."""

import pytest
from torchrl.data import Categorical

import graphrl as gr


class Shifts(gr.GraphEnv):
    """The early shift takes 0.2 now, or leaves 1 for the late one, which comes after a pause."""

    def __init__(self):
        spec = gr.GraphSpec(nodes={"x": 2})
        super().__init__(spec, agents=gr.Agents(Categorical(2), 1, reward="team"))

    def new_episode(self):
        self.time = self.saved = 0

    def observe(self):
        agents = {0: {"early": 0}, 2: {"late": 0}}.get(self.time, {})
        return gr.Observation({"x": [[self.time, self.saved]], "edge_index": []}, agents)

    def act(self, action):
        self.time, self.saved = self.time + 1, action.get("early", self.saved)
        earned = {1: 0.2 * (1 - self.saved), 3: self.saved}.get(self.time, 0)
        return gr.Outcome(earned, terminated=self.time == 3)


@pytest.mark.parametrize("kind", [gr.VDN, gr.QMIX])
def test_a_later_reward_reaches_an_earlier_shift(kind):
    algorithm = kind(warmup_frames=0, n_steps=1, tau=0.3, lr=0.01)
    run = gr.train(
        Shifts, algorithm, frames=1536, validations=0, encoder={"hidden": 16, "depth": 0}
    )
    assert gr.evaluate(run.policy, Shifts, episodes=1).returns == [1]

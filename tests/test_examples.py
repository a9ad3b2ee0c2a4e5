import graphrl as gr
from examples import behaviour_cloning, custom_parts, demo, plain_torchrl, plain_torchrl_agents


def test_plain_torchrl_learns():
    covers = plain_torchrl.main()
    assert covers[-1] < covers[0] - 2


def test_plain_torchrl_learns_shortest_paths_for_agents_that_come_and_go():
    assert plain_torchrl_agents.main() < 1.9


def test_a_clone_learns_from_a_rollout_file():
    assert behaviour_cloning.main() > 0.9


def test_the_demo_comes_within_one_node_of_the_known_optima(capsys):
    demo.main(frames=2048)
    lines = capsys.readouterr().out.splitlines()[-4:-2]
    nodes, policy, greedy, optimum = zip(*(map(int, x.split()[-4:]) for x in lines), strict=True)
    assert nodes == (34, 77)
    assert greedy == optimum == (14, 42)
    assert policy[0] in (14, 15)  # random play takes about 25 and 58
    assert policy[1] in (42, 43)


def test_a_custom_head_on_an_image_learns_resumes_with_a_worker_and_loads(tmp_path):
    env, parts = custom_parts.Sprayers, custom_parts.PARTS
    settings = {"out": tmp_path, "resume": True, "validations": 0, **parts}
    gr.train(env, custom_parts.ALGORITHM, frames=3072, **settings)
    run = gr.train(env, custom_parts.ALGORITHM, frames=3584, workers=1, **settings)
    assert len(run.metrics["seconds"]) == 14
    result = gr.evaluate(gr.load_run(tmp_path, **parts).policy, env)
    assert result == gr.evaluate(run.policy, env)
    assert result.means()["agents/return"] > -0.1  # the best blind dose is off by 0.25

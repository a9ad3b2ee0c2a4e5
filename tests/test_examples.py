from examples import behaviour_cloning, demo, plain_torchrl


def test_plain_torchrl_learns():
    covers = plain_torchrl.main()
    assert covers[-1] < covers[0] - 2


def test_a_clone_learns_from_a_rollout_file():
    assert behaviour_cloning.main() > 0.9


def test_the_demo_prints_the_known_optima(capsys):
    demo.main(frames=2048)
    rows = [line.split()[-4:] for line in capsys.readouterr().out.splitlines()[-4:-2]]
    assert [(nodes, optimum) for nodes, _, _, optimum in rows] == [("34", "14"), ("77", "42")]
    assert all(int(policy) >= int(optimum) for _, policy, _, optimum in rows)

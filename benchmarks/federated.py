"""Two clients with one graph family each, against central training on as many frames."""

import contextlib
import io
import tempfile
from functools import partial

import graphrl as gr
from graphrl.cli.main import main
from graphrl.tasks import VertexCover

SETTINGS = ["vertex_cover", "frames=122880", "validations=6"]
COMMANDS = {
    "central": ["train"],
    "federated": [
        "federate",
        "--rounds=6",
        *(f"--client=env_args.family={f}" for f in ("ba", "er")),
    ],
}

if __name__ == "__main__":
    for seed in range(3):
        for name, command in COMMANDS.items():
            with tempfile.TemporaryDirectory() as out:
                with contextlib.redirect_stdout(io.StringIO()):
                    main([*command, *SETTINGS, f"seed={seed}", f"--out={out}", "--traceback"])
                play = partial(gr.evaluate, gr.load_run(out).policy, episodes=256, seed=1000)
            covers = {f: play(partial(VertexCover, 100, f)).means()["cover"] for f in ("ba", "er")}
            print(f"seed {seed}, {name}: mean cover on 100 nodes {covers}", flush=True)

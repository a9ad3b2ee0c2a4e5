"""api.txt is a snapshot of the public names, so that no change to them goes unnoticed.

A program that follows a release's docs keeps working. A line may change only where users gain
from that, and then CHANGELOG.md gives the upgrade step.
"""

import ast
import importlib
import importlib.metadata
import inspect
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

import graphrl as gr
from graphrl import tasks
from graphrl.cli.main import _parsers
from graphrl.integrations.sb3 import GraphExtractor
from graphrl.runs import config
from graphrl.runs.config import shipped
from graphrl.runs.names import import_named

ROOT = Path(__file__).parents[1]
# Classes that users are handed and never construct. Only these members are promised.
HANDED = {
    "AgentGroup": {"key", "is_present", "acts", "waits", "counts_in_loss", "fill_signals"},
    "Networks": {"actor", "critic", "encoder", "q", "continuous_q", "mixer"},
    "Ragged": {"from_list", "to_list", "lengths", "concat", "from_nested", "to_nested"},
}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(plain))


def members(kind):
    """Our own public members. Those without a docstring only fill in for a base class."""
    bases = [base for base in kind.__mro__ if base.__module__.startswith("graphrl")]
    names = {name for base in bases for name in vars(base) if name[0] != "_"}
    return sorted(HANDED.get(kind.__name__, names))


def surface():
    named = {name: getattr(gr, name) for name in gr.__all__}
    named |= {f"tasks.{name}": getattr(tasks, name) for name in tasks.__all__}
    envs = [config.read_config(name)["env"] for name in shipped()]
    named |= {env: import_named(env, "env") for env in envs if "tasks" not in env}
    named["integrations.sb3.GraphExtractor"] = GraphExtractor
    for name, value in named.items():
        constructor = value.__init__ if inspect.isclass(value) else value
        yield name if name in HANDED else name + signature(constructor)
        for member in members(value) if inspect.isclass(value) else ():
            found = getattr(value, member)
            if inspect.isroutine(found) and found.__doc__:
                yield f"{name}.{member}{signature(found)}"
            elif isinstance(found, property):
                yield f"{name}.{member}"
    for command, parser in _parsers()[1].items():
        flags = sorted(flag for action in parser._actions for flag in action.option_strings)
        yield f"graphrl {command} {' '.join(flags)}"
    yield f"config keys: {' '.join(config.KEYS)}"
    yield f"configs: {' '.join(shipped())}"


def test_the_public_surface_is_the_promised_one():
    assert list(surface()) == (ROOT / "tests" / "api.txt").read_text().splitlines()


def test_names_of_missing_extras_fail_only_when_called():
    code = (
        "import sys; sys.modules['matplotlib'] = None; from graphrl import *; print('in'); draw()"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "in\n"
    assert done.stderr.strip().endswith("pip install '.[plot]'")


PRIVATE = {
    "tensordict:TensorDictBase": ["_get_str"],
    "tensordict:TensorDict": [
        *("_new_unsafe", "_apply_nest", "_memmap_", "_load_memmap"),
        *("_reduce_get_metadata", "_from_dict_validated"),
    ],
    "tensordict.base:": ["_register_tensor_class"],
    "torch._C._functorch:": ["is_batchedtensor"],
    "torchrl.data:Storage": [
        "_attached_entities",
        "_bump_mutation_revision",
        "_empty",
        "_set_last_cursor",
    ],
    "torchrl.data:RoundRobinWriter": ["_cursor", "_write_count"],
    "torchrl.data:TensorStorage": ["_len_along_dim0"],
    "torchrl.data:TensorSpec": ["_reshape", "_unflatten", "_project", "_encode_eager"],
    "torchrl.envs:EnvBase": ["_post_step_mdp_hooks", "_step_proc_data"],
    "ray._private.worker:": ["_global_node"],
    "ray._private.node:Node": ["start_api_server", "live_processes"],
    "ray._private.ray_constants:": ["ENABLE_RAY_CLUSTER", "ENABLE_RAY_CLUSTERS_ENV_VAR"],
    "torch:Tensor": ["_make_wrapper_subclass"],
    "torch:_C": ["_functorch", "_are_functorch_transforms_active", "DisableTorchFunctionSubclass"],
    "torch.nn:Module": ["_apply"],
    "torch:": ["_C"],
    "torch.distributions:Distribution": ["_validate_args"],
    "torch.autograd:forward_ad": ["_current_level"],
    "torch.distributed:ProcessGroupGloo": ["_Options"],
}
GLOO = ["_devices", "_timeout"]
PYG = ["_slice_dict", "_inc_dict", "_num_graphs", "_num_nodes", "_key"]
OF_MODULES = ["_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"]
OF_MODULES += ["_compiled_call_impl", "_modules", "_parameters", "_buffers"]


@pytest.mark.parametrize("place", PRIVATE)
def test_the_private_names_that_we_touch_exist(place):
    module, _, name = place.partition(":")
    owner = getattr(importlib.import_module(module), name, sys.modules[module])
    assert [own for own in PRIVATE[place] if not hasattr(owner, own)] == []


def test_a_module_has_the_private_names_that_we_read():
    from torch_geometric.nn import SAGEConv

    assert [name for name in [*OF_MODULES, "_explain"] if not hasattr(SAGEConv(1, 1), name)] == []


def test_gloos_options_have_the_private_names_that_we_set():
    options = torch.distributed.ProcessGroupGloo._Options()
    assert [name for name in GLOO if not hasattr(options, name)] == []


def test_pygs_own_batch_has_the_private_names_that_ours_sets():
    from torch_geometric.data import Batch, HeteroData

    batch = Batch.from_data_list([HeteroData(a={"num_nodes": 1})])
    assert [n for n in PYG if not (hasattr(batch, n) or hasattr(batch["a"], n))] == []


def test_no_other_private_name_of_a_dependency_is_read_or_set():
    nodes = [
        n for f in (ROOT / "graphrl").rglob("*.py") for n in ast.walk(ast.parse(f.read_text()))
    ]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    stored = [node for node in attributes if isinstance(node.ctx, ast.Store)]
    ours = {node.attr for node in stored if ast.unparse(node.value) in ("self", "cls")}
    ours |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {node.id for node in nodes if isinstance(node, ast.Name)}
    used = {node.attr for node in attributes if node.attr[0] == "_" and node.attr[1] != "_"}
    assert used - ours <= {
        "_exit",
        "_cache",  # of Numba's dispatcher, which tests/ragged/test_kernels.py checks
        "_fetch_traj",  # of a SliceSampler, which tests/storage/test_replay.py checks
        "_replace",  # of a NamedTuple
        *GLOO,
        *OF_MODULES,
        *PYG,
        *(name for names in PRIVATE.values() for name in names),
    }
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    imported = {f"{node.module}.{name.name}" for node in imports for name in node.names}
    private = {name for name in imported if "._" in name and not name.startswith("graphrl")}
    known = {f"{place.partition(':')[0]}.{name}" for place in PRIVATE for name in PRIVATE[place]}
    assert private <= known | {place.partition(":")[0] for place in PRIVATE}


def test_ray_is_held_to_the_release_whose_private_names_were_tested():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    allowed, installed = Requirement(extras["ray"][0]).specifier, importlib.metadata.version("ray")
    major, minor, _ = installed.split(".")
    assert installed in allowed
    assert f"{major}.{int(minor) + 1}" not in allowed

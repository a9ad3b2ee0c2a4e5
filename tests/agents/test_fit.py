"""The one comparison of a policy with an env."""

import pytest
from torchrl.data import Bounded, Categorical, Unbounded

import graphrl as gr
from graphrl.agents.as_json import require_fit
from graphrl.agents.schema import EnvSchema, hide, make_group
from graphrl.errors import InputError
from graphrl.specs.graph import schema_of


def schema(options=2, **nodes):
    spec = gr.GraphSpec(nodes=nodes)
    return EnvSchema(
        spec, ("graph",), (make_group(schema_of(spec), None, Categorical(options), ()),)
    )


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (
            schema(x=Unbounded(1)),
            r"the node field 'y' is float\[2\] there, and missing in this env",
        ),
        (schema(x=Unbounded(1), y=Unbounded(3)), r"'y' is float\[2\] there, and float\[3\] in"),
        (schema(y=Unbounded(2), x=Unbounded(1)), "the order is the node field 'x' first there"),
        (schema(3, x=Unbounded(1), y=Unbounded(2)), "the action of the agent is Categorical"),
    ],
)
def test_the_first_difference_is_named(env, message):
    with pytest.raises(InputError, match=f"^init is for another env: .*{message}"):
        require_fit(schema(x=Unbounded(1), y=Unbounded(2)), env, "init", in_order=True)


def test_bounds_of_floats_do_not_count_and_hidden_fields_do():
    actor = hide(schema(x=Unbounded(1), y=Unbounded(2)), ["y"])
    require_fit(actor, schema(x=Bounded(0.0, 1.0, (1,)), y=Unbounded(2)), "The policy")
    with pytest.raises(InputError, match="the node field 'y'"):
        require_fit(actor, schema(x=Unbounded(1)), "The policy")

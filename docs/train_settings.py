"""Shows the settings of ``train`` on the API page. Griffe reads only source, which lacks them."""

import inspect

import griffe

from graphrl.training.train import train


class TrainSettings(griffe.Extension):
    def on_function_instance(self, *, func: griffe.Function, **_: object) -> None:
        if func.path == f"{train.__module__}.train" and func.docstring is not None:
            func.docstring.value = train.__doc__
            parameters = inspect.signature(train).parameters.values()
            func.parameters = griffe.Parameters(*map(_for_griffe, parameters))


def _for_griffe(parameter: inspect.Parameter) -> griffe.Parameter:
    return griffe.Parameter(
        parameter.name,
        annotation=parameter.annotation,
        kind=griffe.ParameterKind[parameter.kind.name.lower()],
        default=None if parameter.default is parameter.empty else repr(parameter.default),
    )

"""The `build_cmdstan_model` function."""

import json
from collections.abc import Sequence

from stangen.codegen.backends.registry import BACKENDS
from stangen.commands.inputs import DataSource, load_model
from stangen.commands.render import render
from stangen.runtime.cmdstan.export import CmdStanModelWithInputs, export_cmdstan_model
from stangen.spec.load import SpecSource


def build_cmdstan_model(
    spec: SpecSource,
    *,
    data: DataSource = None,
    variant: Sequence[str] = (),
    overrides: Sequence[str] = (),
    target: str | None = None,
) -> CmdStanModelWithInputs:
    """Compile the Stan program of a spec with CmdStan, for use through cmdstanpy.

    Draws from the returned model have none of the checks of `stangen.fit`: neither its
    convergence criteria nor its test of the solver's accuracy.

    Parameters
    ----------
    spec
        Path of a YAML spec, or a mapping with the same content.
    data, variant, overrides, target
        As in `stangen.check`.

    Returns
    -------
    cmdstanpy.CmdStanModel
        With two more attributes, `data` and `inits`: the dicts that `stangen.render` writes
        with `with_data=True`.

    Examples
    --------
    >>> import stangen
    >>> spec, _ = stangen.init("oral_two")
    >>> model = stangen.build_cmdstan_model(spec)
    >>> fit = model.sample(
    ...     model.data, inits=model.inits, chains=1, iter_warmup=100, iter_sampling=50, seed=1
    ... )
    >>> fit.stan_variable("CL").shape
    (50,)
    """
    model = load_model(spec, variant, overrides, target, data)
    files = render(
        spec, data=data, variant=variant, overrides=overrides, target=target, with_data=True
    )
    code, data_json, inits_json = files.values()
    fork = BACKENDS[model.target].cmdstan_fork
    cmdstan_model = export_cmdstan_model(code, threads=model.threading, fork=fork)
    cmdstan_model.data, cmdstan_model.inits = json.loads(data_json), json.loads(inits_json)
    return cmdstan_model

"""Bayesian population PK/PD: from a short spec to a fast Stan program and its posterior.

Each command is a function here. They load on first use, so that each imports only what it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stangen.resources import VERSION

if TYPE_CHECKING:
    from stangen.commands.build_cmdstan_model import build_cmdstan_model as build_cmdstan_model
    from stangen.commands.calibrate import calibrate as calibrate
    from stangen.commands.check import check as check
    from stangen.commands.compare import compare as compare
    from stangen.commands.fit import fit as fit
    from stangen.commands.fit_variants import fit_variants as fit_variants
    from stangen.commands.import_nonmem import import_nonmem as import_nonmem
    from stangen.commands.init import init as init
    from stangen.commands.init import library as library
    from stangen.commands.predict import predict as predict
    from stangen.commands.prior import prior as prior
    from stangen.commands.regimens import regimens as regimens
    from stangen.commands.render import render as render
    from stangen.commands.report import report as report
    from stangen.commands.schema import schema as schema
    from stangen.commands.simulate import simulate as simulate
    from stangen.commands.verify import verify as verify
    from stangen.fits.storage import open_fit as open_fit

__version__ = VERSION

_FUNCTION_NAMES = [
    "build_cmdstan_model",
    *("calibrate", "check", "compare", "fit", "fit_variants", "import_nonmem", "init", "library"),
    *("open_fit", "predict", "prior", "regimens", "render", "report", "schema", "simulate"),
    "verify",
]
_MODULE_EXCEPTIONS = {"library": "commands.init", "open_fit": "fits.storage"}


def __getattr__(name: str) -> Any:
    if name not in _FUNCTION_NAMES:
        raise AttributeError(f"module 'stangen' has no attribute {name!r}")
    module = _MODULE_EXCEPTIONS.get(name, f"commands.{name}")
    return getattr(import_module(f"stangen.{module}"), name)


def __dir__() -> list[str]:
    return list(_FUNCTION_NAMES)

"""The public API: its names, signatures, docstrings and reference page."""

import dataclasses
import inspect
import pkgutil
import re
from typing import get_type_hints

import pytest

import stangen
from stangen import errors, plots
from stangen.inference.settings import Settings
from tests.helpers.paths import ROOT_DIRECTORY

REFERENCE = (ROOT_DIRECTORY / "docs" / "api.md").read_text(encoding="utf-8")
FUNCTIONS = {f"stangen.{name}": getattr(stangen, name) for name in dir(stangen)}
PLOTS = {f"plots.{name}": getattr(plots, name) for name in plots.__all__}


def format_signature(function):
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(inspect.Signature(parameters)).replace("'", '"')


def test_no_submodule_shadows_a_public_function():
    submodules = {module.name for module in pkgutil.iter_modules(stangen.__path__)}
    assert not submodules & set(dir(stangen))
    assert all(inspect.isfunction(function) for function in FUNCTIONS.values())


def test_reference_lists_exactly_the_public_signatures():
    matches = re.findall(r"(?m)^(?:\| `)?((?:stangen|plots)\.\w+)(\((?:[^()]|\(\))*\))", REFERENCE)
    documented = {name: " ".join(signature.split()) for name, signature in matches}
    assert documented == {name: format_signature(f) for name, f in (FUNCTIONS | PLOTS).items()}


def test_reference_lists_every_exception():
    names = [name for name, value in vars(errors).items() if name.endswith("Error")]
    assert names
    assert [name for name in names if f"| `{name}` |" not in REFERENCE] == []


@pytest.mark.parametrize("name", ["fit", "fit_variants", "verify", "compare", "calibrate"])
def test_documented_result_members_exist(name):
    result_type = get_type_hints(getattr(stangen, name))["return"]
    members = re.findall(rf"`{result_type.__name__}\.(\w+)", REFERENCE)
    assert members
    assert set(members) <= {*dir(result_type), *get_type_hints(result_type)}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring_has_parameters_returns_and_an_example(name):
    docstring = inspect.getdoc(FUNCTIONS[name])
    section = docstring.partition("Parameters\n----------\n")[2].partition("\n\nReturns\n")[0]
    documented = re.findall(r"\w+", " ".join(re.findall(r"(?m)^\w[\w, ]*", section)))
    assert sorted(documented) == sorted(inspect.signature(FUNCTIONS[name]).parameters)
    assert "\nReturns\n" in docstring
    assert f"{name}(" in docstring.partition("\nExamples\n")[2]


@pytest.mark.parametrize("function", [stangen.fit, stangen.fit_variants, stangen.calibrate])
def test_sampler_settings_are_keywords_with_the_same_defaults(function):
    defaults = dataclasses.asdict(Settings())
    assert {name: function.__kwdefaults__[name] for name in defaults} == defaults
    with pytest.raises(TypeError, match=rf"{function.__name__}\(\) .* 'chain'"):
        function("spec.yaml", chain=2)

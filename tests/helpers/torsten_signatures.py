"""Torsten's signatures as forward declarations, so that stock stanc can check a program's types."""

import re

EVENTS = (
    "array[] real time, array[] real amt, array[] real rate, array[] real ii, "
    "data array[] int evid, data array[] int cmt, data array[] int addl, data array[] int ss"
)
THETA = "array[,] real theta"
MODIFIERS = "array[,] real biovar, array[,] real tlag"
CONTROLS = "data real rel_tol, data real abs_tol, data real max_steps"
ODE = f"vector f, data int n, {EVENTS}, {THETA}, {MODIFIERS}, {CONTROLS}"
SIGNATURES = {
    "onecpt|twocpt": [f"{EVENTS}, {THETA}", f"{EVENTS}, {THETA}, {MODIFIERS}"],
    "linode": [f"{EVENTS}, array[] matrix K, {MODIFIERS}"],
    "rk45|bdf|adams|(onecpt|twocpt)_(rk45|bdf)": [ODE],
}


def add_torsten_declarations(code):
    """A declaration cannot take a function, so a call with Torsten's arguments stands for it."""
    for name, kind in set(re.findall(r"(pmx_solve_(\w+))\(", code)):
        [signatures] = [
            overloads for key, overloads in SIGNATURES.items() if re.fullmatch(key, kind)
        ]
        states = "[0]', [0]'" if "_" in kind else "[0]'"
        call = f"derivative(0.0, {states}, {{0.0}}, {{0.0}}, {{0}})"
        code = code.replace(f"{name}(derivative,", f"{name}({call},")
        lines = "".join(f"\n  matrix {name}({signature});" for signature in signatures)
        code = code.replace("\nfunctions {", "\nfunctions {" + lines, 1)
    return code

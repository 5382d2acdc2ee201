"""PREDPP's ADVAN and TRANS routines as compartments, and its prediction F."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from stangen.model import tree
from stangen.model.tree import ONE, ZERO, Expr, Number, Ref, divide, make_call
from stangen.nonmem.code import INITIALIZATION_FLAG, Interpreter
from stangen.nonmem.control import ControlStream
from stangen.nonmem.model_record import read_compartments

_ADVAN_STATES = {
    1: ["central"],
    2: ["depot", "central"],
    3: ["central", "peripheral"],
    4: ["depot", "central", "peripheral"],
    10: ["central"],
    11: ["central", "peripheral1", "peripheral2"],
    12: ["depot", "central", "peripheral1", "peripheral2"],
}
_SUPPORTED_TRANS = {1: (1, 2), 2: (1, 2), 3: (1, 3, 4), 4: (1, 3, 4), 11: (1, 4), 12: (1, 4)}
_GENERAL_LINEAR_ADVANS = (5, 7)
_ODE_ADVANS = (6, 8, 9, 13, 14, 15)
_DOSE_MODIFIER_PREFIXES = {"lag": "ALAG", "bioavailability": "F", "duration": "D", "rate": "R"}

type Entries = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class PredppRoutine:
    advan: int
    trans: int
    states: list[str]
    default_dose_state: str  # the defaults apply to records with no CMT
    default_observed_state: str


def read_routine(control: ControlStream) -> PredppRoutine:
    numbers = {"ADVAN": 0, "TRANS": 1}
    control.require_record("SUBROUTINES")
    text = re.sub(r"\b(ADVAN|TRANS)\s*=?\s*(?:\1)?(\d+)", r"\1=\2", control.get_text("SUBROUTINES"))
    for key, value in re.findall(r"([^\s,=]+)(?:(?:\s*=\s*|\s+(?=\d))([^\s,]+))?", text):
        if key in numbers and value.isdigit():
            numbers[key] = int(value)
        elif not re.fullmatch(r"(SS)?A?TOLC?\d*|SS\d*|[DS]P|DOUBLE", key):
            control.add_refusal("SUBROUTINES", key)
    advan, trans = numbers.values()
    if advan not in (supported := sorted([*_ADVAN_STATES, *_GENERAL_LINEAR_ADVANS, *_ODE_ADVANS])):
        hint = f"Supported routines: ADVAN {', '.join(map(str, supported))}."
        control.add_refusal("SUBROUTINES", f"ADVAN{advan}", hint)
        if not {"MODEL", "DES"} <= control.texts.keys():
            control.raise_refusals()
        advan = _ODE_ADVANS[0]  # to list the other refusals too
    if trans not in _SUPPORTED_TRANS.get(advan, (1,)):
        control.add_refusal("SUBROUTINES", f"TRANS{trans}")
    if advan in _ADVAN_STATES:
        return PredppRoutine(advan, trans, _ADVAN_STATES[advan], _ADVAN_STATES[advan][0], "central")
    declared = read_compartments(control)
    states: dict[str, list[str]] = {}
    for number, (label, attributes) in enumerate(declared, 1):
        name = re.sub(r"[^a-z0-9_]", "", label.lower())
        is_usable = name[:1].isalpha() and name not in (*states, "out", "t", "tad")
        states[name if is_usable else f"comp{number}"] = attributes
    if not states:
        raise control.make_error("MODEL", "", "$MODEL has no compartments", "List them with COMP=.")

    def select_default(attribute: str, name: str, excluded: str) -> str:
        flagged = [state for state, attributes in states.items() if attribute in attributes]
        allowed = [state for state, attributes in states.items() if excluded not in attributes]
        return [*flagged, *([name] if name in allowed else []), *allowed, *states][0]

    dosed = select_default("DEFDOSE", "depot", "NODOSE")
    observed = select_default("DEFOBSERVATION", "central", "")
    return PredppRoutine(advan, trans, list(states), dosed, observed)


def _require_variable(code: Interpreter, *names: str) -> Expr:
    if (value := code.find_variable(*names)) is None:
        if code.control.refusals:  # a refused statement or TRANS routine may define it
            return ONE
        raise code.control.make_error("PK", "", f"$PK does not define {names[0]}", "Define it.")
    return value


def _add_library_flows(code: Interpreter, routine: PredppRoutine, entries: Entries) -> None:
    center = routine.states.index("central") + 1
    central, peripherals = entries["central"], list(enumerate(routine.states[center:], center + 1))
    if "depot" in entries:
        entries["depot"]["flows"] = {"central": _require_variable(code, "KA", "K12")}
    if routine.advan == 10:
        saturation = tree.add(_require_variable(code, "KM"), Ref("state", "central"))
        central["flows"] = {"out": divide(_require_variable(code, "VM"), saturation)}
    elif routine.trans == 1:
        central["flows"] = {"out": _require_variable(code, "K", f"K{center}0")}
        for number, name in peripherals:
            central["flows"][name] = _require_variable(code, f"K{center}{number}")
            entries[name]["flows"] = {"central": _require_variable(code, f"K{number}{center}")}
    else:
        volume = _require_variable(code, f"V{center}" if routine.trans == 4 else "V")
        central |= {"volume": volume, "clearance": _require_variable(code, "CL")}
        for number, name in peripherals:
            if routine.trans == 3:
                entries[name]["volume"] = tree.subtract(_require_variable(code, "VSS"), volume)
            else:
                entries[name]["volume"] = _require_variable(code, f"V{number}")
            exchange = _require_variable(code, f"Q{number}" if len(peripherals) > 1 else "Q")
            entries[name]["exchange"] = {"central": exchange}


def _add_general_linear_flows(code: Interpreter, states: list[str], entries: Entries) -> None:
    destinations = {0: "out", len(states) + 1: "out"} | dict(enumerate(states, 1))
    for name in [*code.variables, *filter(code.data.is_usable, code.data.labels)]:
        pairs = [
            (source, target)
            for source in range(1, len(states) + 1)
            for target in destinations
            if name in (f"K{source}{target}", f"K{source}T{target}") and source != target
        ]
        if len(pairs) > 1:
            raise code.control.make_error("PK", name, f"{name} is ambiguous", "Write it as KiTj.")
        for source, target in pairs:
            flows = entries[states[source - 1]].setdefault("flows", {})
            flows[destinations[target]] = _require_variable(code, name)


def translate_compartments(code: Interpreter, routine: PredppRoutine) -> Entries:
    """Run $PK and $DES, and leave F defined for $ERROR."""
    code.run_record("PK")
    entries: Entries = {name: {} for name in routine.states}
    if routine.advan in _ADVAN_STATES:
        _add_library_flows(code, routine, entries)
    elif routine.advan in _GENERAL_LINEAR_ADVANS:
        _add_general_linear_flows(code, routine.states, entries)
    for number, entry in enumerate(entries.values(), 1):
        for key, prefix in _DOSE_MODIFIER_PREFIXES.items():
            if (value := code.find_variable(f"{prefix}{number}")) is not None:
                entry[key] = value
        if (initial := code.find_variable(f"A_0({number})")) is not None:
            initial = code.substitute_values(initial, {INITIALIZATION_FLAG: ONE})
            entry["initial"] = code.add_definition(f"A_0({number})", initial)
    scaled = _build_scaled_amounts(code, routine)
    if routine.advan in _ODE_ADVANS:
        code.control.require_record("DES")
        code.run_record("DES")
        for number, entry in enumerate(entries.values(), 1):
            entry["derivative"] = code.find_variable(f"DADT({number})") or ZERO
    code.variables["F"] = code.add_definition("F", _build_prediction(code, routine, scaled))
    if routine.default_dose_state == routine.states[0]:
        return entries
    # Doses with no CMT go to a spec's first compartment.
    numbered = {name: {"cmt": n} | entry for n, (name, entry) in enumerate(entries.items(), 1)}
    return {routine.default_dose_state: numbered[routine.default_dose_state]} | numbered


def _build_scaled_amounts(code: Interpreter, routine: PredppRoutine) -> dict[int, Expr]:
    def find_scale(number: int, name: str) -> Expr:
        if routine.advan not in _ADVAN_STATES and "SC" in code.variables:
            # NONMEM defines SC only for the routines that have a fixed central compartment.
            hint = "Name the scale by its compartment number, as in S2."
            return code.find_variable(f"S{number}") or code.defer_refusal("SC", hint)
        is_central = name == "central" and routine.advan in _ADVAN_STATES
        return code.find_variable(f"S{number}", *["SC"] * is_central) or ONE

    return {
        number: tree.multiply(Ref("state", name), divide(ONE, find_scale(number, name)))
        for number, name in enumerate(routine.states, 1)
    }


def _build_prediction(code: Interpreter, routine: PredppRoutine, scaled: dict[int, Expr]) -> Expr:
    """F: the scaled amount in the compartment that an observation's CMT selects."""
    default, column = routine.states.index(routine.default_observed_state) + 1, Ref("column", "CMT")
    numbers: list[float] = [default]
    if code.data.is_usable("CMT"):
        numbers = list(scaled)
        if code.data.cells is not None:
            observed_cmts = np.unique(code.data.evaluate_rows(column, observed=True))
            numbers = sorted({float(cmt) or default for cmt in observed_cmts}) or [default]
    for number in set(numbers) - set(scaled):
        cause = f"observations of the output compartment, or CMT {number:g}, cannot be translated"
        ref = Ref("constant", "refused output")
        code.refusals[ref] = code.control.make_error("INPUT", "CMT", cause)
        return ref
    if code.data.cells is not None and code.data.is_usable("CMT"):
        for number in scaled.keys() - set(numbers):
            code.unobserved_compartments.append(make_call("==", column, Number(float(number))))
    last = default if default in numbers else numbers[-1]
    prediction = scaled[int(last)]
    for number in reversed([cmt for cmt in numbers if cmt != last]):
        test = make_call("==", column, Number(float(number)))
        prediction = make_call("if", test, scaled[int(number)], prediction)
    return prediction

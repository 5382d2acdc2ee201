"""Models written twice, as a spec and for the oracle, with every parameter a data column.

In a spec, `cl` is the column CL times an estimated multiplier that starts at 1. So one program
serves any number of scenarios, and still has a gradient.
"""

import re
from dataclasses import dataclass, replace

import numpy as np

from tests.helpers.oracle import Route, System

# The bounds of the uniform distribution of each column.
RANGES = {
    "CL": (1, 4),
    "V": (8, 25),
    "KA": (0.2, 2),
    "Q2": (1, 5),
    "V2": (5, 30),
    "Q3": (0.5, 3),
    "V3": (5, 20),
    "KE0": (0.1, 1),
    "MTT": (1, 8),
    "KOUT": (0.1, 0.5),
    "E0": (5, 20),
    "EMAX": (0.4, 0.9),
    "EC50": (0.5, 5),
    "VM": (100, 140),
    "KM": (15, 40),
    "SPLIT": (0.2, 0.8),
    **{f"{name}{cmt}": bounds for cmt in (1, 2) for name, bounds in
       {"LAG": (0.1, 5.5), "F": (0.4, 1.3), "D": (0.5, 15), "R": (8, 80)}.items()},
}  # fmt: skip
MODIFIERS = {"lag": "LAG", "bioavailability": "F", "duration": "D", "rate": "R"}


@dataclass(frozen=True)
class Structure:
    name: str
    compartments: dict
    prediction: str
    system: System

    @property
    def columns(self):
        identifiers = re.findall(r"\w+", f"{self.compartments} {self.prediction}")
        return [name for name in RANGES if name.lower() in identifiers]

    def build_spec(self, **spec_keys):
        multipliers = [f"m{name}" for name in self.columns]
        return {
            "name": self.name,
            "compartments": self.compartments,
            "equations": {name.lower(): f"m{name} * {name}" for name in self.columns},
            "parameters": {name: {"lower": 0, "init": 1} for name in multipliers},
            "observations": {"y": {"prediction": self.prediction, "error": "additive(1)"}},
            "priors": dict.fromkeys(multipliers, "normal(1, 1)"),
            **spec_keys,
        }

    def add_modifiers(self, *keys, cmts=(1, 2)):
        """With these dose modifiers (all four by default) on its first compartments."""
        compartments, routes = dict(self.compartments), dict(self.system.routes)
        for cmt, name in zip(cmts, self.compartments, strict=False):
            columns = {key: f"{MODIFIERS[key]}{cmt}" for key in keys or MODIFIERS}
            compartments[name] = compartments[name] | {k: c.lower() for k, c in columns.items()}
            readers = {
                key.replace("bioavailability", "fraction"): lambda row, c=column: getattr(row, c)
                for key, column in columns.items()
            }
            routes[cmt] = [replace(routes[cmt][0], **readers)]
        return replace(self, compartments=compartments, system=replace(self.system, routes=routes))


def build_rate_matrix(size, *flows):
    """From (source, target, rate); a target of None leaves the body."""
    matrix = np.zeros((size, size))
    for source, target, rate in flows:
        matrix[source, source] -= rate
        if target is not None:
            matrix[target, source] += rate
    return matrix


def build_direct_routes(count):
    return {state + 1: [Route(state)] for state in range(count)}


def build_linear_system(size, flows, output=lambda x, r: x[1] / r.V, routes=None):
    return System(
        size,
        routes or build_direct_routes(size),
        output,
        lambda r: build_rate_matrix(size, *flows(r)),
    )


def list_oral_flows(r):
    return [(0, 1, r.KA), (1, None, r.CL / r.V)]


def list_two_compartment_flows(r):
    return [*list_oral_flows(r), (1, 2, r.Q2 / r.V), (2, 1, r.Q2 / r.V2)]


DEPOT = {"depot": {"flows": {"central": "ka"}}}
CENTRAL = {"central": {"volume": "v", "clearance": "cl"}}
SHALLOW = {"shallow": {"volume": "v2", "exchange": {"central": "q2"}}}
DEEP = {"deep": {"volume": "v3", "exchange": {"central": "q3"}}}
RESPONSE = {
    "response": {
        "initial": "e0",
        "derivative": "kout * (e0 * (1 - emax * central / v / (ec50 + central / v)) - response)",
    }
}

INTRAVENOUS = Structure(
    "intravenous",
    CENTRAL,
    "central / v",
    build_linear_system(1, lambda r: [(0, None, r.CL / r.V)], lambda x, r: x[0] / r.V),
)
ORAL = Structure("oral", DEPOT | CENTRAL, "central / v", build_linear_system(2, list_oral_flows))
TWO_COMPARTMENT = Structure(
    "two",
    DEPOT | CENTRAL | SHALLOW,
    "central / v",
    build_linear_system(3, list_two_compartment_flows),
)
THREE_COMPARTMENT = Structure(
    "three",
    DEPOT | CENTRAL | SHALLOW | DEEP,
    "central / v",
    build_linear_system(
        4, lambda r: [*list_two_compartment_flows(r), (1, 3, r.Q3 / r.V), (3, 1, r.Q3 / r.V3)]
    ),
)
EFFECT = Structure(
    "effect",
    DEPOT | CENTRAL | {"site": {"derivative": "ke0 * (central / v - site)"}},
    "site + 0.1 * central / v",
    System(
        3,
        build_direct_routes(2),
        lambda x, r: x[2] + 0.1 * x[1] / r.V,
        lambda r: np.array([[-r.KA, 0, 0], [r.KA, -r.CL / r.V, 0], [0, r.KE0 / r.V, -r.KE0]]),
    ),
)
TRANSIT = Structure(
    "transit",
    {"depot": DEPOT["depot"] | {"transit": {"count": 2, "mean_time": "mtt"}}} | CENTRAL,
    "central / v",
    build_linear_system(
        5,
        lambda r: [*list_oral_flows(r), (2, 3, 3 / r.MTT), (3, 4, 3 / r.MTT), (4, 0, 3 / r.MTT)],
        routes={1: [Route(2)], 2: [Route(1)]},
    ),
)
# Drug returns to the gut through the bile, so no closed form applies.
RECYCLING = Structure(
    "recycling",
    DEPOT
    | {"central": CENTRAL["central"] | {"flows": {"bile": "q3 / v"}}}
    | SHALLOW
    | {"bile": {"flows": {"depot": "ke0"}}},
    "central / v",
    build_linear_system(
        4, lambda r: [*list_two_compartment_flows(r), (1, 3, r.Q3 / r.V), (3, 0, r.KE0)]
    ),
)
PARALLEL = Structure(
    "parallel",
    {
        "depot": DEPOT["depot"] | {"bioavailability": "split", "lag": "lag1"},
        "central": CENTRAL["central"]
        | {"doses_from": "depot", "bioavailability": "1 - split", "duration": "d2", "lag": "lag2"},
    },
    "central / v",
    build_linear_system(
        2,
        list_oral_flows,
        routes={
            1: [
                Route(0, lambda r: r.LAG1, lambda r: r.SPLIT),
                Route(1, lambda r: r.LAG2, lambda r: 1 - r.SPLIT, lambda r: r.D2, zero_order=True),
            ]
        },
    ),
)


def compute_response_derivative(amount, response, r):
    concentration = amount / r.V
    return r.KOUT * (r.E0 * (1 - r.EMAX * concentration / (r.EC50 + concentration)) - response)


TURNOVER = Structure(
    "turnover",
    DEPOT | CENTRAL | RESPONSE,
    "response + central / v",
    System(
        3,
        build_direct_routes(2),
        lambda x, r: x[2] + x[1] / r.V,
        derivative=lambda x, r: np.array(
            [
                -r.KA * x[0],
                r.KA * x[0] - r.CL / r.V * x[1],
                compute_response_derivative(x[1], x[2], r),
            ]
        ),
        initial=lambda r: [0, 0, r.E0],
    ),
)
SATURABLE = Structure(
    "saturable",
    DEPOT | {"central": {"volume": "v", "clearance": "vm / (km + central / v)"}},
    "central / v",
    System(
        2,
        build_direct_routes(2),
        lambda x, r: x[1] / r.V,
        derivative=lambda x, r: np.array(
            [-r.KA * x[0], r.KA * x[0] - r.VM * x[1] / (r.KM * r.V + x[1])]
        ),
    ),
)
WARFARIN = Structure(
    "warfarin",
    {"depot": {"flows": {"gut": "ke0"}}, "gut": DEPOT["depot"]} | CENTRAL | RESPONSE,
    "response if DVID == 2 else central / v",
    System(
        4,
        build_direct_routes(1),
        lambda x, r: x[3] if r.DVID == 2 else x[2] / r.V,
        derivative=lambda x, r: np.array(
            [
                -r.KE0 * x[0],
                r.KE0 * x[0] - r.KA * x[1],
                r.KA * x[1] - r.CL / r.V * x[2],
                compute_response_derivative(x[2], x[3], r),
            ]
        ),
        initial=lambda r: [0, 0, 0, r.E0],
    ),
)

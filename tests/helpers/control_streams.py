"""Control streams, each with the same model written for the oracle."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from tests.helpers.oracle import Route, System
from tests.helpers.structures import build_direct_routes, build_linear_system

# THETA(1) to THETA(8)
CL, V, KA, Q2, V2, Q3, V3, LAG = 2.0, 15.0, 0.8, 3.0, 25.0, 1.2, 40.0, 0.6
THETAS = "\n".join(f"(0, {value})" for value in (CL, V, KA, Q2, V2, Q3, V3, LAG))
CLEARANCE = "TVCL = THETA(1)*(WT/70)**0.75\nIF (SEX.EQ.1) TVCL = TVCL*0.8\nCL = TVCL*EXP(ETA(1))\n"

ONE_COMPARTMENT_PK = "CL = THETA(1)*EXP(ETA(1))\nV = THETA(2)\nS1 = V\n"

TABLE = pd.DataFrame(
    [
        (subject, time, amt, rate, ii, addl, 0 if amt else 1.5, weight + time / 4, subject % 2)
        for subject, weight in ((1, 55), (2, 90))
        for time, amt, rate, ii, addl in [
            (0, 100, 0, 12, 2),
            *[(time, 0, 0, 0, 0) for time in (1, 5, 13, 30)],
            (36, 50, 10, 0, 0),
            *[(time, 0, 0, 0, 0) for time in (38, 44, 70)],
        ]
    ],
    columns=["ID", "TIME", "AMT", "RATE", "II", "ADDL", "DV", "WT", "SEX"],
)


def build_control_stream(subroutines, pk, error="Y = F + F*EPS(1)", more="", **records):
    records = {
        "PROBLEM": "test",
        "INPUT": " ".join(TABLE.columns),
        "DATA": "data.csv IGNORE=@",
        "SUBROUTINES": subroutines,
        "PK": f"\n{pk}",
        "ERROR": f"\n{error}",
        "THETA": THETAS,
        "OMEGA": "0.09",
        "SIGMA": "0.04",
    } | records
    return "".join(f"${name} {text}\n" for name, text in records.items() if text) + more


@dataclass(frozen=True)
class Case:
    text: str
    system: System


def compute_clearance(row):
    return CL * (row.WT / 70) ** 0.75 * (0.8 if row.SEX == 1 else 1)


def build_mammillary(peripherals, oral, **modifiers):
    central = int(oral)

    def iter_flows(row):
        yield central, None, compute_clearance(row) / V
        if oral:
            yield 0, 1, KA
        for index, (q, volume) in enumerate([(Q2, V2), (Q3, V3)][:peripherals], central + 1):
            yield from [(central, index, q / V), (index, central, q / volume)]

    routes = {1: [Route(0, **modifiers)]}
    return build_linear_system(
        central + 1 + peripherals, iter_flows, lambda x, _: x[central] / V, routes
    )


def compute_saturable_derivative(x, row):
    concentration = x[1] / V
    elimination = compute_clearance(row) * Q2 * concentration / (Q2 + concentration)
    return np.array([-KA * x[0], KA * x[0] - elimination, Q3 * (V3 / (1 + concentration) - x[2])])


def build_case(subroutines, pk, system, **keys):
    return Case(
        build_control_stream(subroutines, CLEARANCE + pk.replace("; ", "\n"), **keys), system
    )


ONE = "V = THETA(2); S1 = V"
CASES = {
    "advan1": build_case("ADVAN1 TRANS2", ONE, build_mammillary(0, False)),
    "advan1_trans1": build_case("ADVAN1", f"{ONE}; K = CL/V", build_mammillary(0, False)),
    "advan2": build_case(
        "ADVAN2 TRANS2",
        "V = THETA(2); KA = THETA(3); ALAG1 = THETA(8); F1 = 0.7; SC = V",
        build_mammillary(0, True, lag=lambda _: LAG, fraction=lambda _: 0.7),
    ),
    "advan3": build_case(
        "ADVAN3 TRANS4",
        "V1 = THETA(2); Q = THETA(4); V2 = THETA(5); S1 = V1",
        build_mammillary(1, False),
    ),
    "advan3_trans3": build_case(
        "ADVAN=ADVAN3 TRANS=TRANS3",
        f"{ONE}; Q = THETA(4); VSS = V + THETA(5)",
        build_mammillary(1, False),
    ),
    "advan4": build_case(
        "ADVAN4 TRANS4",
        "V2 = THETA(2); KA = THETA(3); Q = THETA(4); V3 = THETA(5); S2 = V2",
        build_mammillary(1, True),
    ),
    "advan4_trans1": build_case(
        "ADVAN4 TRANS1",
        "S2 = THETA(2); KA = THETA(3); K = CL/S2; K23 = THETA(4)/S2; K32 = THETA(4)/THETA(5)",
        build_mammillary(1, True),
    ),
    "advan5": build_case(
        "ADVAN5",
        "S1 = THETA(2); K2T1 = THETA(3); K10 = CL/S1",
        build_mammillary(0, True),
        MODEL="COMP=(CENTRAL, DEFOBS) COMP=(GUT, DEFDOSE)",
    ),
    "advan10": build_case(
        "ADVAN10",
        f"{ONE}; VM = 4*CL; KM = THETA(7)",
        System(
            1,
            build_direct_routes(1),
            lambda x, _: x[0] / V,
            None,
            lambda x, r: -4 * compute_clearance(r) * x / (V3 + x),
        ),
    ),
    "advan11": build_case(
        "ADVAN11 TRANS4",
        "V1 = THETA(2); Q2 = THETA(4); V2 = THETA(5); Q3 = THETA(6); V3 = THETA(7); S1 = V1",
        build_mammillary(2, False),
    ),
    "advan12": build_case(
        "ADVAN12 TRANS4",
        "V2 = THETA(2); KA = THETA(3); Q3 = THETA(4); V3 = THETA(5); Q4 = THETA(6); V4 = THETA(7)"
        "; S2 = V2",
        build_mammillary(2, True),
    ),
    "advan13": build_case(
        "ADVAN13 TOL=9",
        "V = THETA(2); KA = THETA(3); KM = THETA(4); S2 = V; A_0(3) = THETA(7)",
        System(
            3,
            build_direct_routes(1),
            lambda x, _: x[1] / V + x[2],
            None,
            compute_saturable_derivative,
            lambda _: [0, 0, V3],
        ),
        MODEL="COMP=(DEPOT) COMP=(CENTRAL) COMP=(RESPONSE)",
        DES="\nCP = A(2)/V\nDADT(1) = -KA*A(1)\nDADT(2) = KA*A(1) - CL*KM*CP/(KM + CP)\n"
        "DADT(3) = THETA(6)*(THETA(7)/(1 + CP) - A(3))",
        error="IPRED = F + A(3)\nY = IPRED + EPS(1)",
    ),
}

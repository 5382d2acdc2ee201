"""Seeded random specs: mostly valid ones whose names collide with Stan's, and mutated copies."""

import random
import re
from itertools import cycle, islice

from stangen.model.distributions import FAMILIES
from stangen.model.error_models import ERROR_MODELS
from stangen.model.evaluate import FUNCTIONS

# Words of Stan and C++, to which the caller adds those of a generated program.
RESERVED = re.findall(
    r"\w+",
    """lower upper target data model parameters functions transformed generated quantities real int
    vector matrix array tuple complex simplex ordered offset multiplier for in while break return
    print reject profile void var auto struct static extern export typedef true false repeat until
    then jacobian lp__ x__ rep_vector normal_lpdf x_lpdf x_rng x_lp exp log pi e sum size min Phi
    class new int8_t double namespace this template NULL EOF errno linux std stan Eigen N""",
)
SPECIAL_TOKENS = [
    *"{}[](),:;#&*!|>'\"%@`\\\t\n-?=~",
    *(
        "null",
        "1e999",
        "-1",
        "0",
        "nan",
        ".inf",
        "*a",
        "&a ",
        "---\n",
        "<<: ",
        "é",
        "\x00",
        "\u2028",
    ),
    *("*/ target += 1; /*", "\n#include x\n", "{{ 7 * 7 }}", "t", "DV", "[]", "{}", "typical("),
]


class SpecGenerator:
    def __init__(self, seed, words):
        self.rng = random.Random(seed)
        pool = sorted(set(words) - {"t", "tad", "last_dose", "TIME", "DV", "AMT"})
        self.pool = self.rng.sample(pool, 60)
        self.priors = {}

    def take_names(self, min_count, max_count):
        return [self.pool.pop() for _ in range(self.rng.randint(min_count, max_count))]

    def maybe_include(self, probability, **entries):
        return entries if self.rng.random() < probability else {}

    def draw_expression(self, names, depth=2):
        rng = self.rng
        if depth == 0 or rng.random() < 0.3:
            return rng.choice(names) if rng.random() < 0.8 else rng.choice(["1", "2", "0.5", "3e9"])
        a, b, c = (self.draw_expression(names, depth - 1) for _ in range(3))
        name = rng.choice(list(FUNCTIONS))
        return rng.choice(
            [
                *(f"({a} {operator} {b})" for operator in "+-*/^"),
                f"({a} {rng.choice(['<', '>=', '==', '!=', 'and', 'or'])} {b})",
                f"({a} if {b} > 1 else {c})",
                rng.choice([f"(not {a})", f"(-{a})", f"({a} if {b} else {c})"]),
                f"{name}({', '.join([a, b, c][: FUNCTIONS[name][0]])})",
            ]
        )

    def draw_distribution(self, names, counts=None):
        name = self.rng.choice(
            [k for k, family in FAMILIES.items() if counts or not family.is_discrete]
        )
        arguments = []
        for position, kind in enumerate(FAMILIES[name].kinds, 1):
            value = self.rng.choice(names) if self.rng.random() < 0.5 else f"0.{position}"
            if kind in ("int", "vector"):
                value = self.rng.choice(counts) if kind == "int" else f"[{value}, 0.5]"
            arguments.append(value)
        return f"{name}({', '.join(arguments)})"

    def draw_parameters(self):
        entries = {}
        for name in self.take_names(2, 5):
            entries[name] = self.rng.choice(
                [{"lower": 0}, {"lower": 0}, {}, {"scale": "logit"}, {"value": 0.5, "scale": "log"}]
            ) | self.maybe_include(
                0.2,
                description=self.rng.choice(SPECIAL_TOKENS),
                unit=self.rng.choice(SPECIAL_TOKENS),
            )
            if "value" not in entries[name]:
                is_plain = self.rng.random() < 0.8
                self.priors[name] = (
                    "normal(1, 1)" if is_plain else self.draw_distribution([*self.priors, "0.5"])
                )
        return entries

    def draw_compartments(self, states, record, time_varying):
        rng, entries = self.rng, {}

        def draw_rate():
            return self.draw_expression(
                time_varying if rng.random() < 0.1 else record, rng.choice([0, 0, 1])
            )

        for index, name in enumerate(states):
            entry = {"volume": rng.choice(record)} | self.maybe_include(0.6, clearance=draw_rate())
            entry |= self.maybe_include(0.7, flows={[*states, "out"][index + 1]: draw_rate()})
            entry |= self.maybe_include(
                0.3 * bool(index), exchange={states[index - 1]: draw_rate()}
            )
            entry |= self.maybe_include(0.15 * bool(index), doses_from=states[0])
            entry |= self.maybe_include(0.2, derivative=self.draw_expression(time_varying))
            entry |= self.maybe_include(
                0.1, transit={"count": rng.randint(0, 3), "mean_time": draw_rate()}
            )
            for key in ("initial", "lag", "bioavailability", "duration", "rate"):
                entry |= self.maybe_include(0.15, **{key: self.draw_expression(record, 1)})
            entries[name] = entry
        return entries

    def draw_effects(self, parameters, columns):
        block, entries = self.pool.pop(), {}
        for name in self.rng.sample(parameters, self.rng.randint(0, len(parameters))):
            entries[name] = self.maybe_include(0.5, block=block) | self.maybe_include(
                0.15, times=columns[0]
            )
            entries[name] |= self.maybe_include(0.15, per=columns[-1])
        size = sum("block" in entry for entry in entries.values())
        prior = self.rng.choice(["lkj", "lkj", "wishart", "inv_wishart"])
        if size and prior != "lkj":
            self.priors[block] = f"{prior}(9, diag({', '.join(['0.1'] * size)}))"
        for name, entry in entries.items():
            if prior == "lkj" or "block" not in entry:
                self.priors[f"omega_{name}"] = "normal(0, 1)"
        return entries

    def draw_endpoint(self, time_varying, columns):
        a, b = (self.draw_expression(time_varying, self.rng.choice([0, 0, 1])) for _ in range(2))
        entry = {"prediction": " + ".join([self.draw_expression(time_varying), *time_varying[-1:]])}
        side = self.rng.choice(["below", "above"])
        censored = self.maybe_include(
            0.3, censored={"when": columns[0], side: self.draw_expression(columns, 0)}
        )
        if self.rng.random() < 0.15:
            return {"log_likelihood": self.draw_expression([*time_varying, "DV"])}
        if self.rng.random() < 0.3:
            return (
                entry
                | censored
                | {"distribution": self.draw_distribution(time_varying, [*columns, "9"])}
            )
        model = self.rng.choice(ERROR_MODELS)
        error = f"{model.name}({', '.join(islice(cycle((a, b)), len(model.arguments)))})"
        return (
            entry
            | censored
            | {"error": error}
            | self.maybe_include(0.2, df=self.draw_expression(time_varying, 0))
        )

    def draw_spec(self):
        rng, parameters = self.rng, self.draw_parameters()
        columns, constants, states = (
            self.take_names(1, 3),
            self.take_names(1, 2),
            self.take_names(0, 4),
        )
        record, equations = [*parameters, *parameters, *constants, *columns], {}
        effects = self.draw_effects(list(parameters), columns)
        record += [f"eta_{name}" for name in effects if rng.random() < 0.2]
        record += [f"omega_{name}" for name in effects if rng.random() < 0.1]
        record += rng.choice([[], [], [f"typical({record[0]})", f'({self.pool.pop()} == "*/ é")']])
        for name in self.take_names(0, 2):
            equations[name] = self.draw_expression(record)
            record.append(name)
        time_varying = [*record, rng.choice(["t", "t", "tad", "last_dose", "TIME"]), *states]
        for name in self.take_names(0, 2):
            equations[name] = self.draw_expression(time_varying)
            time_varying.insert(0, name)
        target = rng.choice(list(parameters))
        forms = ["power", "proportional", "exponential", "additive", "shift"]
        form = "shift" if parameters[target].get("scale") == "logit" else rng.choice(forms)
        covariate = {"column": columns[0], "form": form, "reference": 2, "affects": target}
        endpoints = self.take_names(1, 2)
        if rng.random() < 0.2:
            endpoints[0] = rng.choice([*parameters, *states, *equations])
        styles = ["auto", "centered", "semi_centered", "non_centered", "conditional"]
        return {
            "name": rng.choice(["fuzz", "2-b.c", "é", self.pool.pop()]),
            "description": "".join(rng.sample(SPECIAL_TOKENS, 4)),
            "compartments": self.draw_compartments(states, record, time_varying),
            "parameters": parameters,
            "constants": dict.fromkeys(constants, 2),
            "covariates": self.maybe_include(0.5, **{constants[0]: covariate}),
            "random_effects": effects,
            "equations": equations,
            "derived": {
                n: self.draw_expression([*parameters, *constants]) for n in self.take_names(0, 1)
            },
            "observations": {
                name: self.draw_endpoint(time_varying, columns) | {"when": f"DVID == {number}"}
                for number, name in enumerate(endpoints)
            },
            "priors": self.priors,
            "parameterization": rng.choice(styles),
            **self.maybe_include(0.15, threading=True),
            **self.maybe_include(0.1, initial_time=rng.choice([*constants, *columns, 0])),
            **self.maybe_include(
                0.15, solver={"method": rng.choice(["rk45", "bdf", "adams", "ckrk"])}
            ),
        }


def generate_random_spec(seed, words):
    return SpecGenerator(seed, words).draw_spec()


def mutate_text(text, seed):
    """Return `text` with a few tokens dropped, repeated, swapped or replaced."""
    rng, tokens = random.Random(seed), re.findall(r"\w+|\s+|.", text)
    for _ in range(rng.choice([1, 1, 2, 4])):
        index = rng.randrange(len(tokens))
        special, other = rng.choice(SPECIAL_TOKENS), rng.choice(tokens)
        tokens[index] = rng.choice(["", special, other, other, tokens[index] + special])
    return "".join(tokens)

"""THETA, OMEGA and SIGMA as the spec's parameters, covariates, random effects and priors."""

import itertools
import math
import re
from dataclasses import replace
from typing import Any

import numpy as np

from stangen.model import tree
from stangen.model.tree import ONE, ZERO, Call, Expr, Number, Ref, make_call
from stangen.nonmem.code import Interpreter, get_subscript, make_eta_ref
from stangen.nonmem.estimates import CovarianceBlock, Estimate, make_theta_ref
from stangen.nonmem.individual import IndividualMatch
from stangen.nonmem.naming import NameAllocator, extract_first_identifier
from stangen.nonmem.prior_record import restrict_inverse_wishart
from stangen.nonmem.priors import (
    STRENGTHS,
    PriorSet,
    build_priors,
    convert_to_sd,
    format_exact,
    format_number,
    format_square_root,
)

_UNBOUNDED = (-math.inf, math.inf)


class PopulationBuilder:
    def __init__(
        self, code: Interpreter, names: NameAllocator, individuals: dict[Ref, IndividualMatch]
    ) -> None:
        self.code, self.names, self.individuals = code, names, individuals
        self.parameters: dict[str, Any] = {}
        self.random_effects: dict[str, dict[str, Any]] = {}
        self.priors: dict[str, PriorSet] = {}
        self.derived: dict[str, Expr] = {}
        self.estimates: dict[str, float] = {}  # unlike the inits, not rounded or moved off a bound

    def _add_parameter(
        self, name: str, estimate: Estimate, keys: dict[str, Any], *, is_sd: bool
    ) -> None:
        if estimate.is_fixed:
            text = format_number(estimate.value, 15)
            text = format_square_root(estimate.value**2) if is_sd else text
            self.parameters[name] = {"value": text} | keys if keys else text
            return
        low, high, value = estimate.lower, estimate.upper, estimate.value
        limits = {"lower": low, "upper": high}
        bounds = {key: format_number(x, 15) for key, x in limits.items() if math.isfinite(x)}
        # An estimate may equal its bound, which is not a valid initial value.
        step = min(1e-3 * (abs(value) or 1), (high - low) / 2)
        init = float(format_number(value))
        init = low + step if init <= low else high - step if init >= high else init
        self.parameters[name] = bounds | {"init": format_number(init)} | keys
        self.estimates[name] = value
        self.priors[name] = build_priors(estimate, is_sd=is_sd)

    def add_thetas(self, used: dict[Ref, None]) -> None:
        for number, estimate in enumerate(self.code.estimates.thetas, 1):
            if (ref := make_theta_ref(number)) not in used:
                continue
            if ref not in self.names.by_ref:
                label = extract_first_identifier(estimate.comment)
                self.names.by_ref[ref] = self.names.allocate_name(
                    label, label and f"THETA_{label}", f"THETA{number}"
                )
            scale = self.individuals.get(ref, IndividualMatch(None)).scale
            if scale == "log":
                estimate = replace(estimate, lower=max(estimate.lower, 0.0))
            bounds = _UNBOUNDED if estimate.is_fixed else (estimate.lower, estimate.upper)
            implied = {(0, math.inf): "log", _UNBOUNDED: "identity"}.get(bounds)
            keys = {"scale": scale} if scale and scale != implied else {}
            if estimate.comment and estimate.comment != self.names.by_ref[ref]:
                keys["description"] = " ".join(estimate.comment.split())
            self._add_parameter(self.names.by_ref[ref], estimate, keys, is_sd=False)

    def add_sigmas(self, used: dict[Ref, None]) -> None:
        for ref in sorted(self.code.find_elements("SIGMA", *used), key=get_subscript):
            block, position = self.code.estimates.locate_sigma(get_subscript(ref))
            variance = block.get_variance(position)
            estimate, suffix = convert_to_sd(variance), ""
            if block.inverse_wishart:
                df, scale = restrict_inverse_wishart(block, [position])
                prior = f"inv_gamma({format_exact(df / 2)}, {format_exact(scale[0, 0] / 2)})"
                estimate, suffix = replace(variance, lower=0.0, prior=prior), "_VARIANCE"
            label = variance.comment and variance.comment + suffix
            name = self.names.allocate_name(label, f"SIGMA{get_subscript(ref)}{suffix}")
            self.names.by_ref[ref] = name
            self._add_parameter(name, estimate, {}, is_sd=True)

    def get_priors(self, strength: str) -> dict[str, str]:
        return {name: prior_set[strength] for name, prior_set in self.priors.items()}

    def build_prior_correlations(self) -> dict[str, dict[str, str]]:
        entries: dict[str, dict[str, str]] = {}
        for numbers, correlation in self.code.estimates.theta_correlations.items():
            first, second = (self.names.by_ref.get(make_theta_ref(n), "") for n in numbers)
            if first in self.priors and second in self.priors:
                entries.setdefault(first, {})[second] = format_exact(correlation)
        return entries

    def add_effects(self, block: CovarianceBlock, per: str | None, used: dict[Ref, None]) -> None:
        members: dict[int, str] = {}
        level = per or block.group
        for position, number in enumerate(block.copies[0]):
            ref, variance = make_eta_ref(number), block.get_variance(position)
            thetas = (theta for theta, match in self.individuals.items() if ref in match.effects)
            affected = [self.names.by_ref[theta] for theta in thetas]
            if not affected and ref not in used:
                continue
            label = re.sub(r"(?i)^(IIV|BSV|ETA)_?", "", variance.comment)
            stem = affected[0] if affected else label
            name = f"{stem}_{level}" if level and affected else stem
            if not name[:1].isalpha() or name in self.random_effects:
                name = f"ETA{number}"
            if any(row == position for row, _ in block.loadings):
                name = f"ETA{number}_independent"
            members[position] = self.names.by_ref[ref] = name
            entry: dict[str, Any] = {} if affected == [name] else {"affects": affected}
            self.random_effects[name] = entry | (
                {"per" if per else "group": level} if level else {}
            )
            self._add_parameter(f"omega_{name}", convert_to_sd(variance), {}, is_sd=True)
        for group in block.split_independent(list(range(block.size))):
            group_members = {
                position: members[position] for position in group if position in members
            }
            if len(group_members) > 1 or (group_members and block.inverse_wishart):
                self._add_block(block, group_members)
        self._derive_factored_moments(block, members)

    def _derive_factored_moments(self, block: CovarianceBlock, members: dict[int, str]) -> None:
        """Report the SDs and correlations of the ETAs of a banded block."""

        def build_covariance(i: int, j: int) -> Expr:
            weights = block.loadings | {(i, i): ONE, (j, j): ONE}
            return tree.sum_terms(
                tree.multiply_factors(
                    [weights[i, k], weights[j, k], Ref("population", f"var_{name}")]
                )
                for k, name in members.items()
                if (i, k) in weights and (j, k) in weights
            )

        pairs = [pair for pair, loading in block.loadings.items() if loading in self.names.by_ref]
        sds = {}
        for position in sorted({position for pair in pairs for position in pair}):
            name = self.names.allocate_name(f"SD_ETA{block.copies[0][position]}")
            self.derived[name] = make_call("sqrt", build_covariance(position, position))
            sds[position] = Ref("population", name)
        for j, i in pairs:
            name = self.names.allocate_name(f"COR_ETA{block.copies[0][i]}_ETA{block.copies[0][j]}")
            self.derived[name] = tree.divide(build_covariance(i, j), tree.multiply(sds[i], sds[j]))

    def _add_block(self, block: CovarianceBlock, members: dict[int, str]) -> None:
        pairs = {(j, i): block.entries[j, i] for i, j in itertools.combinations(members, 2)}
        label = self.names.allocate_name("Omega")
        for name in members.values():
            self.random_effects[name]["block"] = label
        prior = "lkj(2)"
        if shape := block.lkj_shape:  # each row that is integrated out raises it by a half
            group = block.find_correlated(next(iter(members)))
            prior = f"lkj({format_exact(shape + (len(group) - len(members)) / 2)})"
        if block.inverse_wishart:
            df, scale = restrict_inverse_wishart(block, list(members))
            rows = ", ".join(f"[{', '.join(map(format_exact, row))}]" for row in scale)
            prior = f"inv_wishart({format_exact(df)}, [{rows}])"
            for name in members.values():
                del self.priors[f"omega_{name}"]
        self.priors[label] = dict.fromkeys(STRENGTHS, prior)
        matrix = np.eye(len(block.copies[0]))
        for (j, i), entry in pairs.items():
            variance_product = block.get_variance(i).value * block.get_variance(j).value
            matrix[j, i] = entry.value / math.sqrt(variance_product)
        # An estimated matrix may be singular after rounding, which is not a valid initial value.
        shrinkage = 0.99 if np.linalg.eigvalsh(matrix)[0] < 1e-4 else 1
        for j, i in pairs:
            start = format_number(shrinkage * matrix[j, i])
            self.parameters[f"cor_{members[i]}_{members[j]}"] = {"init": start}

    def build_covariates(self) -> dict[str, dict[str, Any]]:
        affected: dict[tuple[Expr, int], list[str]] = {}
        originals: dict[Expr, Expr] = {}
        for ref, individual in self.individuals.items():
            factors = [self.names.rename_refs(factor) for factor in individual.factors]
            originals |= zip(factors, individual.factors, strict=True)
            for index, factor in enumerate(factors):
                key = (factor, factors[:index].count(factor))
                affected.setdefault(key, []).append(self.names.by_ref[ref])
        entries: dict[str, dict[str, Any]] = {}
        for (factor, _), affects in affected.items():
            name, entry = _match_covariate_form(factor) or ("", {})
            original = originals[factor]
            if not name or name in entries:
                columns = self.code.find_columns(original)
                name = self.names.allocate_name("_".join([*columns[:1], "on", affects[0]]))
                entry = {"factor": original}
            entries[name] = entry | {"affects": affects}
        return entries


def _match_covariate_form(factor: Expr) -> tuple[str, dict[str, Any]] | None:
    """The coefficient and the entry of a factor that has one of the spec's forms."""
    match factor:
        case Call("^", (Call("/", (Ref("column") as x, Number(r))), Ref("population", b))) if r > 0:
            return b, {"column": x, "form": "power", "reference": Number(r)}
        case Call("exp", (Call("*", pair),)):
            form = "exponential"
        case Call("+", (Number(1), Call("*", pair))):
            form = "proportional"
        case _:
            return None
    for coefficient, change in (pair, pair[::-1]):
        column, reference = change, ZERO
        match change:
            case Call("-", (left, Number() as right)):
                column, reference = left, right
        match coefficient, column:
            case Ref("population", name), Ref("column", _):
                entry: dict[str, Any] = {"column": column, "form": form}
                return name, entry | ({} if reference == ZERO else {"reference": reference})
    return None

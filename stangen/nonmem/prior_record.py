"""$PRIOR NWPRI, as the densities that NONMEM's BAYES and NUTS methods use."""

import itertools
import re

import numpy as np
from scipy import linalg

from stangen.arrays import Floats
from stangen.errors import SpecError
from stangen.nonmem.control import ControlStream
from stangen.nonmem.estimates import CovarianceBlock, Estimates, read_blocks, read_thetas
from stangen.nonmem.priors import format_exact, format_square_root

_COUNT_OPTIONS = ("NTHETA", "NETA", "NEPS", "NTHP", "NETP", "NEPP", "NPEXP")
_HARMLESS_OPTIONS = ("NWPRI", "PLEV", "ITYP", "NSAM", "ISS", "CNT", "DISPLAY", "ICMAX")
_VALUE_RECORDS = ("THETAP", "OMEGAPD", "SIGMAPD")
_MATRIX_RECORDS = ("THETAPV", "OMEGAP", "SIGMAP")


def read_prior(control: ControlStream, estimates: Estimates) -> bool:
    """Move the hyperparameters from `estimates` to their priors. Return whether any apply."""
    if "PRIOR" not in control.texts:
        for name in ("TTDF", "OLKJDF", "SLKJDF"):
            if any(_read_setting(control, name, 100, 0)):
                record = name if name in control.texts else "ESTIMATION"
                control.add_error(record, name, f"{name} without $PRIOR cannot be translated")
        for name in {*_VALUE_RECORDS, *_MATRIX_RECORDS} & control.texts.keys():
            control.add_error(name, "", f"${name} without $PRIOR NWPRI cannot be translated")
        return False
    counts, is_active = _read_options(control)
    if counts is None:
        return False
    # In the old spelling, the hyperparameters follow the model's own THETA, OMEGA and SIGMA.
    theta_count = counts.get("NTHETA") or len(estimates.thetas)
    values = [theta.value for theta in estimates.thetas[theta_count:]]
    del estimates.thetas[theta_count:]
    matrices = _split_off_blocks(control, estimates.omegas, counts.get("NETA"))
    sigma_modes = _split_off_blocks(control, estimates.sigmas, counts.get("NEPS"))
    means, omega_dfs, sigma_dfs = (
        [theta.value for theta in read_thetas(control, name)] for name in _VALUE_RECORDS
    )
    variances, omega_modes = (read_blocks(control, name) for name in ("THETAPV", "OMEGAP"))
    sigma_modes += read_blocks(control, "SIGMAP")
    if not means:
        means, values = values[: counts.get("NTHP", 0)], values[counts.get("NTHP", 0) :]
    if not variances:
        variances, matrices = matrices, _split_off_blocks(control, matrices, len(means), 0)
    omega_modes = matrices + omega_modes
    if not omega_dfs:
        omega_dfs, values = values[: len(omega_modes)], values[len(omega_modes) :]
    sigma_dfs = values + sigma_dfs
    if not is_active or control.estimation_options.get("NOPRIOR", "0") != "0":
        return False

    covariance = linalg.block_diag(np.zeros((0, 0)), *_list_matrices(variances))
    if len(covariance) != len(means) or len(means) > len(estimates.thetas):
        raise _make_mismatch_error(control, "THETA")
    _set_theta_priors(control, estimates, means[: counts.get("NTHP") or None], covariance)
    for name, blocks, modes, dfs, count in (
        ("OMEGA", estimates.omegas, omega_modes, omega_dfs, counts.get("NETP")),
        ("SIGMA", estimates.sigmas, sigma_modes, sigma_dfs, counts.get("NEPP")),
    ):
        _split_off_blocks(control, modes, count)
        _set_variance_priors(control, name, blocks, modes, dfs)
    return True


def _read_options(control: ControlStream) -> tuple[dict[str, int] | None, bool]:
    """Return the counts (None if the record is refused), and whether estimation uses the prior."""
    text = control.get_text("PRIOR")
    if "NWPRI" not in text or "TNPRI" in text or text.count("NWPRI") > 1:
        word = "TNPRI" if "TNPRI" in text else "$PRIOR"
        control.add_refusal("PRIOR", word, "State the prior in one $PRIOR NWPRI record.")
        return None, False
    clauses = []
    for clause in re.findall(r"\(([^)]*)\)", text):
        problems = re.findall(r"I?PROB[A-Z]*\s*(?:=|\.EQ\.)?\s*(\d+)", clause)
        if re.search(r"\.(NE|[LG][TE])\.", clause):
            control.add_refusal("PRIOR", clause)
        is_simulation = re.search(r"SIM|ICALL\D*4", clause)
        clauses.append(not is_simulation and all(int(n) == control.problem for n in problems))
    counts = {}
    options = re.findall(
        r"([A-Z]+)(?:(?:\s*=\s*|\s*(?=[\d.]))([^\s,]+))?", re.sub(r"\(.*?\)", "", text)
    )
    for key, value in options:
        if key in _COUNT_OPTIONS and value.isdigit() and (key != "NPEXP" or int(value) <= 1):
            counts[key] = int(value)
        elif key not in _HARMLESS_OPTIONS:
            control.add_refusal("PRIOR", key)
    return counts, any(clauses) or not clauses


def _make_mismatch_error(control: ControlStream, name: str) -> SpecError:
    cause = f"the values of $PRIOR do not match the structure of ${name}"
    hint = "Give each THETA a mean and a variance, and each block a block and a df of its own."
    return control.make_error("PRIOR", "", cause, hint)


def _split_off_blocks(
    control: ControlStream,
    blocks: list[CovarianceBlock],
    size: int | None,
    default: int | None = None,
) -> list[CovarianceBlock]:
    """Remove and return the blocks after the first `size` rows. 0 and None stand for `default`."""
    if (size := size or default) is None:
        return []
    ends = list(itertools.accumulate((b.size * len(b.copies) for b in blocks), initial=0))
    if size not in ends:
        raise _make_mismatch_error(control, "OMEGA or $SIGMA")
    removed = blocks[ends.index(size) :]
    del blocks[ends.index(size) :]
    return removed


def _list_matrices(blocks: list[CovarianceBlock]) -> list[Floats]:
    return [block.build_matrix() for block in blocks for _ in block.copies]


def _read_setting(control: ControlStream, name: str, count: int, default: float) -> list[float]:
    """One value for each of `count` items. The $ESTIMATION option overrides the record."""
    text = re.sub(
        r"\(([^)]*)\)\s*X(\d{1,3})", lambda m: f" {m[1]} " * int(m[2]), control.get_text(name)
    )
    option = control.estimation_options.get(name, "0")
    try:
        values = [float(word) for word in re.findall(r"[^\s,()]+", text)] + [0.0] * count
        return [float(option) or value or default for value in values[:count]]
    except ValueError:
        raise control.make_error("PRIOR", name, f"{name} is not a number", "Correct it.") from None


def _set_theta_priors(
    control: ControlStream, estimates: Estimates, means: list[float], covariance: Floats
) -> None:
    dfs = _read_setting(control, "TTDF", len(means), 0)
    indices = [index for index in range(len(means)) if not estimates.thetas[index].is_fixed]
    if indices and np.linalg.eigvalsh(covariance[np.ix_(indices, indices)])[0] <= 0:
        cause = "the prior covariance of THETA is not positive definite"
        raise control.make_error("PRIOR", "", cause, "Correct its values.")
    sds = np.sqrt(np.diag(covariance))
    for index in indices:
        prefix = f"student_t({format_exact(dfs[index])}, " if dfs[index] else "normal("
        arguments = f"{format_exact(means[index])}, {format_square_root(covariance[index, index])}"
        estimates.thetas[index].prior = f"{prefix}{arguments})"
    for i, j in itertools.combinations(indices, 2):
        if covariance[i, j] and (dfs[i] or dfs[j]):
            control.add_error("PRIOR", "TTDF", "TTDF with correlated THETAs cannot be translated")
        elif covariance[i, j]:
            estimates.theta_correlations[i + 1, j + 1] = covariance[i, j] / (sds[i] * sds[j])


def _set_variance_priors(
    control: ControlStream,
    name: str,
    blocks: list[CovarianceBlock],
    modes: list[CovarianceBlock],
    dfs: list[float],
) -> None:
    lkj_name, weight_name = f"{name[0]}LKJDF", f"{name[0]}VARF"
    shapes = _read_setting(control, lkj_name, len(modes), 0)
    weights = _read_setting(control, weight_name, len(modes), 1)
    sizes = [block.size for block in blocks[: len(modes)]]
    if not modes and any(_read_setting(control, lkj_name, 1, 0)) and blocks:
        control.add_error("PRIOR", lkj_name, f"{lkj_name} without ${name}P cannot be translated")
    if sizes != [mode.size for mode in modes] or (len(dfs) < len(modes) and not all(shapes)):
        raise _make_mismatch_error(control, name)
    for index, (block, mode) in enumerate(zip(blocks, modes, strict=False)):
        matrix, shape, weight = mode.build_matrix(), shapes[index], weights[index]
        if block.get_variance(0).is_fixed or (not shape and dfs[index] == -block.size - 1):
            continue  # NONMEM ignores the prior, or takes it as flat
        if shape < 0 or (shape and weight < 0):  # a user's routine; a half-t of unstated scale
            word = lkj_name if shape < 0 else weight_name
            control.add_error("PRIOR", word, f"a negative {word} cannot be translated")
        elif np.linalg.eigvalsh(matrix)[0] <= 0 or (not shape and dfs[index] <= block.size - 1):
            cause = f"the prior of block {index + 1} of ${name} is improper"
            hint = f"Make it positive definite, with more than {block.size - 1} degrees of freedom."
            control.add_error("PRIOR", "", f"{cause}, so it cannot be translated", hint)
        elif shape:
            block.lkj_shape = shape
            for position, variance in enumerate(np.diag(matrix)):
                median, sd = map(format_square_root, (variance, 1 / weight))
                block.get_variance(position).prior = f"lognormal(log({median}), {sd})"
        elif name == "SIGMA" and len(block.split_independent(list(range(block.size)))) < block.size:
            control.add_error("PRIOR", "", "a $PRIOR on correlated EPS cannot be translated")
        else:
            block.inverse_wishart = dfs[index], dfs[index] * matrix


def restrict_inverse_wishart(block: CovarianceBlock, positions: list[int]) -> tuple[float, Floats]:
    """Return the df and the scale matrix of the prior on these correlated rows of `block`.

    Holding the covariances with other groups at 0 conditions the density, which adds their rows
    to the df. Rows of the same group that the model does not use are integrated out.
    """
    assert block.inverse_wishart is not None
    df, scale = block.inverse_wishart
    group = block.find_correlated(positions[0])
    df += (block.size - len(group)) - (len(group) - len(positions))
    return df, scale[np.ix_(positions, positions)]

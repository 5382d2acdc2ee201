"""Fixed and banded $OMEGA blocks, as linear combinations of independent effects.

With Omega = L D L' and L unit lower triangular, ETA = L z where z has the variances D. L has the
band of Omega, so estimating D and the entries of L within the band estimates the same matrices.
"""

import itertools

import numpy as np

from stangen.model.tree import Number
from stangen.nonmem.control import ControlStream
from stangen.nonmem.estimates import CovarianceBlock, Estimate, Estimates, make_theta_ref


def factor_constrained_blocks(control: ControlStream, estimates: Estimates) -> None:
    for block in estimates.omegas:
        for group in block.split_independent(list(range(block.size))):
            if any(block.entries[j, i].is_fixed for i, j in itertools.combinations(group, 2)):
                _factor_group(control, estimates, block, group)


def _factor_group(
    control: ControlStream, estimates: Estimates, block: CovarianceBlock, group: list[int]
) -> None:
    matrix = block.build_matrix()[np.ix_(group, group)]
    is_fixed = block.get_variance(group[0]).is_fixed
    has_inner_zero = np.tril((matrix == 0) & (np.cumsum(matrix != 0, axis=1) > 0)).any()
    has_prior = block.inverse_wishart or block.lkj_shape
    defect = None
    if np.linalg.eigvalsh(matrix)[0] <= 0:
        defect = "that is not positive definite"
    elif has_inner_zero and not is_fixed:
        defect = "with a zero inside its band"
    elif has_prior and not is_fixed:
        defect = "that is banded and has a $PRIOR"
    if defect:
        cause = f"an $OMEGA BLOCK {defect} cannot be translated"
        control.add_error("OMEGA", "BLOCK", cause, "Split it, or estimate all of it.")
        return
    cholesky = np.linalg.cholesky(matrix)
    for row, j in enumerate(group):
        comment = block.get_variance(j).comment
        block.entries[j, j] = Estimate(float(cholesky[row, row] ** 2), is_fixed, comment)
        for column, k in enumerate(group[:row]):
            block.entries[j, k] = Estimate(0.0, is_fixed=True)
            if (loading := float(cholesky[row, column] / cholesky[column, column])) == 0:
                continue
            if not is_fixed:
                label = f"ETA{block.copies[0][j]}_on_ETA{block.copies[0][k]}"
                estimates.thetas.append(Estimate(loading, is_fixed=False, comment=label))
            theta = make_theta_ref(len(estimates.thetas))
            block.loadings[j, k] = Number(loading) if is_fixed else theta

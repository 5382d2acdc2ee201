"""The quadratic approximation of each subject's log likelihood that `conditional` is scaled by.

It comes from finite differences of the program's own gradient, so it serves every error model
and solver. Subjects are independent, so one step in an effect covers all subjects.
"""

from dataclasses import replace

import numpy as np

from stangen.arrays import Floats, Ints
from stangen.codegen.conditional import (
    BOX_COX_LOG_LAMBDA,
    Linearisation,
    apply_box_cox,
    compute_link_values,
    compute_residual_variance_ratio,
    find_likelihood_parameters,
    find_residual_scale_indices,
    get_link_scale,
    invert_link_values,
)
from stangen.codegen.group_offsets import compute_group_offsets
from stangen.inference.chains import ChainRunner
from stangen.inference.inits import is_within_bounds
from stangen.inference.posterior import CompiledPosterior
from stangen.runtime.draws import (
    Draws,
    concatenate_draws,
    count_draws,
    get_thinned_indices,
    index_draws,
)

LINEARIZATION_DRAW_COUNT = 20
_FINITE_DIFFERENCE_STEP = 0.003  # in SDs: above ODE solver noise, below the scale of curvature
HALF_WEIGHT_CURVATURE_VARIANCE = 0.2
_BOX_COX_LAMBDAS = (BOX_COX_LOG_LAMBDA, 0.5, 1.0, -0.5, -1.0)


def estimate_linearization(
    runner: ChainRunner,
    posterior: CompiledPosterior,
    population: Draws,
    effects: Draws,
    z_columns: Ints,
) -> Linearisation | None:
    """Average over thinned draws. Return None if fewer than two have finite gradients."""
    model, (group, _) = posterior.model, posterior.program.conditional_effects
    theta = compute_link_values(model, population)
    theta_steps = _FINITE_DIFFERENCE_STEP * np.maximum(theta.std(axis=0), 1e-6)
    indices = get_thinned_indices(count_draws(effects), LINEARIZATION_DRAW_COUNT)
    population, effects = index_draws(population, indices), index_draws(effects, indices)
    shape = len(indices), len(theta_steps)
    theta = np.broadcast_to(compute_link_values(model, population), shape)
    eta = np.stack([effects[name] for name in group.names], axis=-1)
    eta += compute_group_offsets(model, posterior.records, effects, eta.shape)
    omega = group.compute_covariance(model, population, len(indices)).mean(axis=0)
    eta_steps = _FINITE_DIFFERENCE_STEP * np.sqrt(np.diag(omega))

    points = [(population, effects)]
    for name, step in zip(group.names, eta_steps, strict=True):
        points.append((population, effects | {name: effects[name] + step}))
    for shift in np.diag(theta_steps):
        points.append((population | invert_link_values(model, theta + shift), effects))
    all_populations, all_effects = map(concatenate_draws, zip(*points, strict=True))
    gradients = _compute_eta_gradients(posterior, all_populations, all_effects, z_columns)
    gradients = gradients.reshape(len(points), *eta.shape)
    runner.gradient_count += len(points) * len(indices)
    usable = np.isfinite(gradients).all(axis=(0, 2, 3))
    if usable.sum() < 2:
        return None
    gradients, eta, theta = gradients[:, usable], eta[usable], theta[usable]
    theta_reference, chol_omega = np.median(theta, axis=0), np.linalg.cholesky(omega)
    delta_theta, scale_indices = theta - theta_reference, find_residual_scale_indices(model)
    fractions = _estimate_variance_fractions(scale_indices, gradients @ chol_omega, theta_steps)
    # From here on, the gradients are scaled to the residual variance at theta_reference.
    shifts = np.r_[np.zeros((1 + len(eta_steps), len(theta_reference))), np.diag(theta_steps)]
    ratio = compute_residual_variance_ratio(delta_theta + shifts[:, None], fractions)
    gradients *= ratio[..., None, None]
    # [draws, subjects, effects, effects then parameters]
    curvature = np.moveaxis(gradients[0] - gradients[1:], 0, -1) / np.r_[eta_steps, theta_steps]
    information, cross_information = np.split(curvature, [len(eta_steps)], axis=-1)
    information = (information + information.mT) / 2

    is_logged = [get_link_scale(item) == "log" for item in find_likelihood_parameters(model)]
    whitened = chol_omega.T @ information @ chol_omega
    sensitivity = _compute_mode_sensitivity(whitened, chol_omega.T @ cross_information)
    lambdas = _select_box_cox_lambdas(sensitivity, delta_theta)
    lambdas = np.where(is_logged, lambdas, BOX_COX_LOG_LAMBDA)
    cross_information = _regress_to_reference(cross_information, delta_theta, lambdas)
    mean_information = information.mean(axis=0)
    score = gradients[0].mean(axis=0) + np.einsum("sij,sj->si", mean_information, eta.mean(axis=0))
    score += cross_information @ apply_box_cox(delta_theta, lambdas).mean(axis=0)
    is_auto = model.parameterization == "auto"
    weights = _compute_information_weights(information, omega, is_auto=is_auto)
    weighted = weights @ mean_information
    score, symmetric = np.einsum("sij,sj->si", weights, score), (weighted + weighted.mT) / 2
    return Linearisation(
        symmetric, score, weights @ cross_information, theta_reference, lambdas, fractions
    )


def _estimate_variance_fractions(
    scale_indices: list[int], gradients: Floats, theta_steps: Floats
) -> Floats:
    """Estimate each residual SD's fraction of the variance, by least squares on the gradients."""
    fractions = np.zeros(len(theta_steps))
    for index in scale_indices:
        perturbed = gradients[index - len(theta_steps)]
        squared_norm = max(np.vdot(perturbed, perturbed), 1e-300)
        growth = np.vdot(gradients[0] - perturbed, perturbed) / squared_norm
        fractions[index] = max(growth, 0) / np.expm1(2 * theta_steps[index])
    return np.asarray(fractions / max(fractions.sum(), 1))


def _regress_to_reference(values: Floats, delta_theta: Floats, lambdas: Floats | float) -> Floats:
    """Solve values = C * exp(lambdas * delta_theta) for C, by least squares over the draws."""
    growth = np.exp(lambdas * delta_theta)
    return np.asarray(np.einsum("dsep,dp->sep", values, growth) / (growth**2).sum(axis=0))


def _compute_mode_sensitivity(information: Floats, cross_information: Floats) -> Floats:
    """Return the derivative of each subject's conditional mode in theta, in posterior SDs.

    Unlike `cross_information`, it does not scale with the curvature.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    precision = (eigenvectors * (1 + np.maximum(eigenvalues, 0))[..., None, :]) @ eigenvectors.mT
    scale = np.linalg.cholesky(precision.mean(axis=0)).mT
    return np.asarray(scale @ np.linalg.solve(precision, cross_information))


def _select_box_cox_lambdas(sensitivity: Floats, delta_theta: Floats) -> Floats:
    """Select each parameter's best-fitting Box-Cox lambda: 0 for a clearance, 1 for a lag time.

    On the log scale, a lag or an exponent near 0 would shift the effects by a large amount
    while the likelihood stays constant.
    """
    squared_errors = []
    for power in _BOX_COX_LAMBDAS:
        growth = np.exp(power * delta_theta)[:, None, None]
        fitted = _regress_to_reference(sensitivity, delta_theta, power) * growth
        squared_errors.append(((sensitivity - fitted) ** 2).sum(axis=(0, 1, 2)))
    return np.asarray(np.take(_BOX_COX_LAMBDAS, np.argmin(squared_errors, axis=0)))


def _compute_eta_gradients(
    posterior: CompiledPosterior, population: Draws, effects: Draws, z_columns: Ints
) -> Floats:
    """The log likelihood's gradient in eta, [draws, subjects, effects]; NaN out of bounds."""
    non_centered = replace(posterior, linearisation=None)
    group, name = posterior.program.conditional_effects
    eta_gradients = np.full((count_draws(effects), *z_columns.shape), np.nan)
    is_inside = np.broadcast_to(is_within_bounds(posterior.model, population), len(eta_gradients))
    population = index_draws(population, is_inside)
    parameters = non_centered.to_stan_parameters(population, index_draws(effects, is_inside))
    gradients = non_centered.sampling_program.compute_log_density(parameters).gradients
    # Here eta = L z with z standard normal, and L L' is Omega.
    omega = group.compute_covariance(posterior.model, population, len(gradients))
    z_gradients = gradients[:, z_columns] + parameters[name]
    eta_gradients[is_inside] = z_gradients @ np.linalg.inv(np.linalg.cholesky(omega))
    return eta_gradients


def _compute_information_weights(information: Floats, omega: Floats, *, is_auto: bool) -> Floats:
    """A matrix for each subject, which weights each principal direction of its information.

    A direction of negative curvature gets no weight. With `is_auto`, a subject is down-weighted
    if its curvature varies between draws, because the quadratic approximation is then poor.
    """
    chol_omega = np.linalg.cholesky(omega)
    whitened = chol_omega.T @ information @ chol_omega
    mean = whitened.mean(axis=0)
    eigenvalues, eigenvectors = np.linalg.eigh(mean)
    weights = (eigenvalues > 0).astype(float)
    if is_auto:
        # The curvature's variance relative to the posterior's, in the directions that data inform.
        precision = 1 + np.maximum(eigenvalues, 0)
        variance = np.mean((eigenvectors.mT @ (whitened - mean) @ eigenvectors) ** 2, axis=0)
        relative = (variance / precision[:, None]).sum(axis=-1) / precision
        curvature_variance = np.average(relative, weights=1 - 1 / precision + 1e-9, axis=-1)
        shrunk = (curvature_variance + np.median(curvature_variance)) / 2  # reduces its noise
        weights /= 1 + (shrunk[:, None] / HALF_WEIGHT_CURVATURE_VARIANCE) ** 2
    weighted = np.linalg.inv(chol_omega.T) @ (eigenvectors * weights[:, None])
    return np.asarray(weighted @ eigenvectors.mT @ chol_omega.T)

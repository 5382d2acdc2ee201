"""The posterior of new subjects given their observations, by adaptive importance sampling."""

import logging

import numpy as np
from scipy.special import logsumexp, softmax

from stangen.analysis.draws import JointDraws, draw_new_subjects
from stangen.analysis.importance import Proposal, WhitenedEffects
from stangen.arrays import Floats
from stangen.dataset.cells import Column
from stangen.dataset.errors import make_data_error
from stangen.dataset.records import Records
from stangen.errors import StangenError
from stangen.fits.storage import Fit
from stangen.model.model import Model

log = logging.getLogger(__name__)

MIN_DRAWS = 1000
_MAX_ADAPTATION_ROUNDS = 30
_TEMPERED_ESS_FRACTION = 0.1  # minimum ESS / proposal count after tempering
_PROPOSAL_COUNTS = (8, 24, 96)  # per population draw, in stages until the target ESS is reached
_TARGET_ESS_FRACTION = 0.5
_MIN_ESS = 100


def condition_on_observations(
    fit: Fit, records: Records, count: int, rng: np.random.Generator
) -> JointDraws:
    _validate_observations(fit.model, records)
    effects = WhitenedEffects(draw_new_subjects(fit, records, max(count, MIN_DRAWS), rng), records)
    proposal = _adapt_proposal(effects, rng)

    # Weighted reservoir sampling of one proposal for each draw and subject.
    selected = np.zeros((effects.size, effects.dimension))
    total = np.full((effects.size, len(effects.columns)), -np.inf)
    for stage_size in _PROPOSAL_COUNTS:
        for z, log_weights in proposal.iter_weighted_batches(stage_size, rng):
            for candidate, weight in zip(z, _mask_rejected(log_weights), strict=True):
                total = np.logaddexp(total, weight)
                with np.errstate(invalid="ignore"):
                    accepted = np.log(rng.random(total.shape)) < weight - total
                for subject, columns in enumerate(effects.columns):
                    cells = np.ix_(accepted[:, subject], columns)
                    selected[cells] = candidate[cells]
        ess = _compute_ess(total)
        if ess.min() >= _TARGET_ESS_FRACTION * effects.size:
            break
    if (is_low := ~(ess >= _MIN_ESS)).any():
        cause = (
            f"The importance sampling ESS is below {_MIN_ESS}: these observations conflict with "
            "the population. Check their units and times, or add them to the data and refit."
        )
        error = make_data_error(records, is_low[records.subject] & records.observed, cause)
        raise StangenError(str(error))
    log.info("Conditioned, with %.0f or more effective draws for each subject.", ess.min())

    grid = (np.arange(effects.size) + 0.5) / effects.size
    resampled = [np.searchsorted(cdf, grid) for cdf in softmax(total, axis=0).cumsum(axis=0).T]
    eta = effects.to_effects(selected)
    return JointDraws(fit.model, effects.population, eta, np.transpose(resampled))


def _validate_observations(model: Model, records: Records) -> None:
    """Reject unusable DV cells, which are otherwise allowed as placeholders in a design."""
    header = model.data.columns.get("DV", "DV")
    unscored = records.observed & (records.censored == 0) & np.isnan(records.dv)
    if header in records.table:
        unusable = unscored & ~Column.from_cells(header, records.table[header]).missing
        if unusable.any():
            raise make_data_error(
                records,
                unusable,
                "DV is not a value that its endpoint can take, so --condition cannot use it. "
                "Leave it empty on a row that is only to be predicted, or mark it as censored.",
            )
    if not (records.observed & ~unscored).any():
        cause = "--condition needs observations: rows with EVID 0 and a DV."
        raise make_data_error(records, [0], cause)


def _adapt_proposal(effects: WhitenedEffects, rng: np.random.Generator) -> Proposal:
    """Adapt the proposal from the prior to each posterior, tempering the weights to keep ESS."""
    proposal = Proposal.from_prior(effects)
    count = 1 + max(map(len, effects.columns)) // 8
    for _ in range(_MAX_ADAPTATION_ROUNDS if effects.dimension else 0):
        z = proposal.draw_z(count, rng)
        log_weights = _mask_rejected(proposal.compute_log_weights(z))
        log_weights = np.maximum(log_weights, -1e300).reshape(count * effects.size, -1)
        power = np.ones(len(effects.columns))
        for _ in range(200):
            is_low = _compute_ess(power * log_weights) < _TEMPERED_ESS_FRACTION * len(log_weights)
            if not is_low.any():
                break
            power[is_low] *= 0.7
        weights = softmax(power * log_weights, axis=0).reshape(count, effects.size, -1)
        proposal = Proposal.from_draws(effects, z, weights)
        if (power == 1).all():
            break
    return proposal


def _mask_rejected(log_weights: Floats) -> Floats:
    return np.where(np.isnan(log_weights), -np.inf, log_weights)


def _compute_ess(log_weights: Floats) -> Floats:
    with np.errstate(invalid="ignore"):
        shifted = log_weights - log_weights.max(axis=0)
        return np.asarray(np.exp(2 * logsumexp(shifted, axis=0) - logsumexp(2 * shifted, axis=0)))

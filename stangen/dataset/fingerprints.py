"""Hashes of subjects' observations, which detect data that a joint prior already contains."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from stangen.dataset.errors import make_data_error
from stangen.dataset.records import Records

MAX_FINGERPRINTS = 1000  # a sample of this size detects any substantial overlap
# Two subjects do not share this many significant digits of DV by chance.
_MIN_IDENTIFYING_DIGITS = 12


def _iter_subjects(records: Records) -> Iterator[tuple[int, list[tuple[str, str]]]]:
    """Yield each observed subject's index, and its times and values in time order."""
    rows = np.flatnonzero(records.observed)
    rows = rows[np.lexsort((records.dv[rows], records.time[rows], records.subject[rows]))]
    for part in np.split(rows, np.flatnonzero(np.diff(records.subject[rows])) + 1):
        values = np.where(records.censored[part] == 0, records.dv[part], 0)
        pairs = zip(records.time[part], values, strict=True)
        yield int(records.subject[part[0]]), [(f"{t:.5g}", f"{dv:.5g}") for t, dv in pairs]


def _compute_fingerprint(subject_id: str, pairs: Sequence[tuple[str, str]]) -> tuple[str, bool]:
    """Return `count:hash`, and whether the values alone identify the subject."""
    digits = sum(len(dv.replace(".", "").strip("-0")) for dv in {dv for _, dv in pairs})
    is_identifying = digits >= _MIN_IDENTIFYING_DIGITS
    text = repr((None if is_identifying else subject_id, list(pairs)))
    return f"{len(pairs)}:{hashlib.sha256(text.encode()).hexdigest()[:12]}", is_identifying


def compute_fingerprints(records: Records, inherited: Sequence[str] = ()) -> list[str]:
    """Return those of `records` and the `inherited` ones, or a sample of them."""
    subjects = _iter_subjects(records)
    fingerprints = {_compute_fingerprint(records.subject_ids[k], pairs)[0] for k, pairs in subjects}
    by_hash = sorted({*fingerprints, *inherited}, key=lambda text: text.split(":")[::-1])
    return by_hash[:MAX_FINGERPRINTS]


def validate_new_observations(records: Records, fingerprints: Sequence[str]) -> None:
    """Raise DataError if subjects repeat those of the earlier fit, even with longer follow-up."""
    known, counts = set(fingerprints), {int(text.split(":")[0]) for text in fingerprints}
    subjects = list(_iter_subjects(records))
    matches: dict[int, bool] = {}
    for subject, pairs in subjects:
        for count in sorted(count for count in counts if count <= len(pairs)):
            text, is_identifying = _compute_fingerprint(records.subject_ids[subject], pairs[:count])
            if text in known:
                matches[subject] = is_identifying
    # Subjects with few digits, as of a binary outcome, match by chance; all of a study do not.
    if matches and (any(matches.values()) or len(matches) >= min(len(known), len(subjects))):
        first_rows = np.unique(records.subject, return_index=True)[1]
        raise make_data_error(
            records,
            first_rows[list(matches)],
            "The joint prior comes from a fit of the same observations, so they would count "
            "twice. Leave these subjects out, or fit all the data without `joint_prior`.",
        )

import numpy as np
import pytest

from stangen.analysis.checks.binning import assign_bins, validate_bins
from stangen.errors import InputError

NOMINAL_TIMES = np.array([0.25, 0.5, 1, 2, 4, 6, 8, 12, 96, 168, 336, 672])


@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize("subject_count", [6, 30, 300])
def test_no_automatic_bin_spans_large_fall(subject_count, offset):
    times = np.repeat(NOMINAL_TIMES, subject_count)
    times *= np.random.default_rng(0).uniform(0.95, 1.05, len(times))
    predictions = 10 * np.exp(-0.3 * times) + np.exp(-0.004 * times)
    groups = assign_bins(times + offset, predictions=predictions)
    assert sorted(np.concatenate(groups)) == list(range(len(times)))
    assert max(predictions[rows].max() / predictions[rows].min() for rows in groups) < 3.5
    assert len(groups) <= len(NOMINAL_TIMES)


def test_bins_follow_count_or_edges():
    x = np.arange(12.0)
    assert [len(rows) for rows in assign_bins(x, 3)] == [4, 4, 4]
    assert [len(rows) for rows in assign_bins(x, [0, 2, 8])] == [3, 6, 3]


@pytest.mark.parametrize("bins", [0, 2.5, "4", [1], [2, 1], [0, np.nan], ["a", "b"]])
def test_invalid_bins_are_rejected(bins):
    with pytest.raises(InputError, match="bins must be"):
        validate_bins(bins)

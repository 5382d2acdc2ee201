import numpy as np
from numpy.testing import assert_allclose

from stangen.runtime.stanli.executable import translate_executable

CODE = """
data { real bound; }
parameters { real<lower=bound> a; vector<lower=-1>[2] b; matrix[2, 3] z; cov_matrix[2] S; }
generated quantities { real total = a + b[1] + 2 * b[2] + z[1, 2] + 3 * z[2, 1] + S[1, 2]; }
"""


def test_cached_positions_give_the_values_of_each_draw():
    """The first b equals its own unconstrained value, and the bound of `a` differs by data set."""
    b = np.array([[0, 0], [0.5, 2], [0, 0], [1, 0]])
    z = np.random.default_rng(0).normal(size=(4, 2, 3))
    draws = {"a": np.full(4, 3.0), "b": b, "z": z, "S": np.tile([[1, 0.4], [0.4, 2]], (4, 1, 1))}
    expected = 3.4 + b @ [1, 2] + z[:, 0, 1] + 3 * z[:, 1, 0]
    for bound in (0, 1, 5):
        program = translate_executable(CODE).load_data({"bound": bound})
        total = program.generate_quantities(draws)[0]["total"]
        assert_allclose(total, expected if bound < 3 else np.nan, rtol=1e-12)

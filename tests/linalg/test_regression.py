import numpy as np

from hssvd_onnx.linalg.regression import Regression, refine_groups


def test_a_fit_from_noisy_inputs_shrinks_unless_it_is_given_the_variances():
    rng = np.random.default_rng(0)
    clean, weights, variances = rng.standard_normal((4000, 4), np.float32), np.ones(4000, np.float32), np.ones(4)
    noisy = clean + rng.standard_normal(clean.shape, np.float32) / 2
    for wanted, expected in ((None, 0.8), (variances, 1)):
        regression = Regression(noisy.copy(), clean.copy(), weights, (), 3300, wanted)
        dense = regression.refine(np.eye(4, dtype=np.float32))[0]
        grouped = refine_groups(np.ones((4, 1), np.float32), noisy, clean, weights, 1, 4, wanted)[0]
        np.testing.assert_allclose((noisy @ dense.T).var(0), expected, atol=0.06)
        np.testing.assert_allclose((noisy * grouped.T).var(0), expected, atol=0.2)
    exact = refine_groups(np.ones((4, 1), np.float32), clean, clean, weights, 1, 4, clean.var(0))[0]
    np.testing.assert_allclose(exact, 1, atol=1e-4)

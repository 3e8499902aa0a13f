"""Comparing a loaded estimator with scikit-learn itself."""

import numpy as np

import toolkit


def seeded(estimator):
    return estimator.set_params(
        **{k: 0 for k in estimator.get_params() if k.endswith("random_state")}
    )


def assert_answers(estimator, rows, inputs, backends, tolerance=1e-5):
    """`rows` are what scikit-learn takes, and `inputs` are the same as tensors."""
    wanted = (getattr(estimator, "predict", None) or estimator.transform)(rows)
    wanted = wanted.toarray() if hasattr(wanted, "toarray") else wanted
    for backend in backends:
        with toolkit.load(estimator, backend=backend) as model:
            found = model.infer(inputs)
        if "label" in found:
            np.testing.assert_array_equal(found["label"], wanted, backend)
            assert ("probabilities" in found) == hasattr(estimator, "predict_proba")
        else:
            values = found["values"].reshape(wanted.shape)
            np.testing.assert_allclose(values, wanted, tolerance, tolerance, err_msg=backend)
        if "probabilities" in found:
            chances = estimator.predict_proba(rows)
            np.testing.assert_allclose(found["probabilities"], chances, atol=tolerance)

"""The fit and all five certificates as n grows, beside scikit-learn's fit alone."""

import _measure
import jax
import numpy as np
from sklearn.linear_model import LogisticRegression

import icljax as icl

TASK, TEST, RIDGE, VOCABULARY = icl.symbols.equality(), ("ABA", "xyx"), 0.01, 1000


def peer(train: dict) -> float:
    """The same kernel, turned into features for a primal solver."""
    strings = [text for texts in train.values() for text in texts]
    y = [TASK[template] for template, texts in train.items() for _ in texts]
    gram = icl.symbols.FrozenKernel()([*strings, TEST[1]])
    features = np.linalg.cholesky(gram + 1e-10 * np.eye(len(gram)))
    model = LogisticRegression(C=1 / (RIDGE * len(y)), fit_intercept=False, tol=1e-10)
    return float(model.fit(features[:-1], y).decision_function(features[-1:])[0])


def main() -> None:
    sizes = {}
    for n in (200, 2000):
        train = icl.symbols.sample(jax.random.key(0), TASK, n, icl.symbols.Substitution(VOCABULARY))

        def ours(train: dict = train) -> float:
            return icl.symbols.certify(TASK, train, TEST, RIDGE).score

        sizes[n] = _measure.race({"icljax": ours, "scikit-learn": lambda train=train: peer(train)})
        np.testing.assert_allclose(ours(), peer(train), atol=1e-6, rtol=0)
    _measure.report("certificates", {"sizes": sizes})


if __name__ == "__main__":
    main()

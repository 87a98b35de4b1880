"""The mathematics in NumPy and float64, written without reference to the library."""

import itertools
from fractions import Fraction

import numpy as np
from scipy import special
from scipy.spatial.distance import cdist


def rbf(lengthscale=1.0, amplitude=1.0):
    scale = np.asarray(lengthscale)
    return lambda a, b: amplitude**2 * np.exp(-cdist(a / scale, b / scale, "sqeuclidean") / 2)


def matern(nu, lengthscale=1.0, amplitude=1.0):
    def kernel(a, b):
        scale = np.asarray(lengthscale)
        r = np.maximum(np.sqrt(2 * nu) * cdist(a / scale, b / scale), 1e-30)
        return amplitude**2 * 2 ** (1 - nu) / special.gamma(nu) * r**nu * special.kv(nu, r)

    return kernel


def linear(variance=1.0):
    return lambda a, b: (a * np.asarray(variance)) @ b.T


def arrays(prompt):
    return [np.asarray(a, np.float64) for a in (prompt.x, prompt.y, prompt.query)]


def gp(kernel, noise, x, y, query):
    k = kernel(x, query)
    solved = np.linalg.solve(kernel(x, x) + noise**2 * np.eye(len(x)), k)
    return y @ solved, np.diag(kernel(query, query)) + noise**2 - (k * solved).sum(0)


def gp_evidence(kernel, noise, x, y):
    matrix = kernel(x, x) + noise**2 * np.eye(len(x))
    return -(y @ np.linalg.solve(matrix, y) + np.linalg.slogdet(2 * np.pi * matrix)[1]) / 2


def gp_mixture(kernels, noises, weights, x, y, query):
    """The logits, and the mixture's mean and variance."""
    pairs = list(zip(kernels, noises, strict=True))
    logits = np.log(weights / np.sum(weights)) + [gp_evidence(*pair, x, y) for pair in pairs]
    means, variances = np.array([gp(*pair, x, y, query) for pair in pairs]).swapaxes(0, 1)
    mean = special.softmax(logits) @ means
    return logits, mean, special.softmax(logits) @ (variances + (means - mean) ** 2)


def inverse_iterates(kernel, noise, x, query, top, bold):
    """[A; kᵀ]·X after each step of X ← aX·(2 − aAX), from X = I/top."""
    matrix = kernel(x, x) + noise**2 * np.eye(len(x))
    inverse, floor = np.eye(len(x)) / top, noise**2 / top
    while True:
        yield np.vstack([matrix, kernel(query, x)]) @ inverse
        gain = 2 / (1 + max(floor, 0.1)) if bold else 1
        inverse = gain * inverse @ (2 * np.eye(len(x)) - gain * matrix @ inverse)
        floor = gain * floor * (2 - gain * floor)


def chebyshev_schedule(lo, hi, steps):
    center, radius = (hi + lo) / 2, (hi - lo) / 2
    ratio, schedule = radius / center, [(1 / center, 0.0)]
    for _ in range(steps - 1):
        following = 1 / (2 * center / radius - ratio)
        schedule.append((2 * following / radius, ratio * following))
        ratio = following
    return schedule


def gp_iterates(kernel, noise, x, y, query, solver, schedule, self_weight):
    """The iterate of each token after each step. `self_weight=None` means no normalisation."""
    tokens = np.vstack([x, query])
    scores = kernel(tokens, x)
    t = np.column_stack([np.append(y, 0), kernel(tokens, query)])
    total = 1 if self_weight is None else scores.sum(1, keepdims=True) + self_weight
    u = velocity = np.zeros_like(t)
    for step_size, momentum in schedule:
        if solver != "chebyshev":
            residual = scores @ (t - u)[:-1] - noise**2 * u
        else:
            residual = t - noise**2 * u - scores @ u[:-1]
        velocity = momentum * velocity + step_size * residual / total
        u = u + velocity
        yield u


def ridge(penalty, x, y, query):
    hessian = x.T @ x / len(x) + penalty * np.eye(x.shape[1])
    return query @ np.linalg.pinv(hessian, hermitian=True, rcond=1e-13) @ x.T @ y / len(x)


def descent_iterates(x, y, penalty, preconditioner, schedule):
    w = velocity = np.zeros(x.shape[1])
    for step_size, momentum in schedule:
        gradient = x.T @ (x @ w - y) / len(x) + penalty * w
        velocity = momentum * velocity - step_size * preconditioner @ gradient
        w = w + velocity
        yield w


def local_design(degree, bandwidth, x, y, point, root=None):
    """The monomials and the labels, each times the root of its weight."""
    u = (x - point) / bandwidth
    powers = [
        p for p in itertools.product(range(degree + 1), repeat=x.shape[1]) if sum(p) <= degree
    ]
    powers.sort(key=lambda p: (sum(p), [-k for k in p]))
    s = np.maximum(1 - np.abs(u).sum(1), 0) if root is None else root(np.linalg.norm(u, axis=1))
    return s[:, None] * np.prod(u[:, None] ** np.array(powers), axis=-1), s * y


def local_polynomial(degree, bandwidth, x, y, query, root=None, ridge=0):
    def fit(point):
        features, labels = local_design(degree, bandwidth, x, y, point, root)
        penalty = np.sqrt(ridge) * np.eye(features.shape[1])
        return np.linalg.lstsq(np.vstack([features, penalty]), np.append(labels, 0 * penalty[0]))[
            0
        ][0]

    return np.array([fit(point) for point in query])


def exact_ridge(penalty, x, y, query):
    """In rational arithmetic. A vanishing penalty picks the shortest solution."""
    x, y, query = (np.vectorize(Fraction, [object])(a) for a in (x, y, query))
    penalty = Fraction(float(penalty)) * len(x) or Fraction(1, 2**1000)
    rows = np.column_stack([x.T @ x + penalty * np.eye(x.shape[1], dtype=int), x.T @ y])
    for i in range(len(rows)):
        pivot = rows[i] / rows[i, i]
        rows -= np.outer(rows[:, i], pivot)
        rows[i] = pivot
    return (query @ rows[:, -1]).astype(float)


def plus(first, second):
    return lambda a, b: first(a, b) + second(a, b)


def times(first, second):
    return lambda a, b: first(a, b) * second(a, b)


def constant(variance):
    return lambda a, b: np.full((len(a), len(b)), float(variance))


def rational_quadratic(lengthscale=1.0, alpha=1.0, amplitude=1.0):
    def kernel(a, b):
        squares = cdist(a / np.asarray(lengthscale), b / np.asarray(lengthscale), "sqeuclidean")
        return amplitude**2 * (1 + squares / (2 * alpha)) ** -alpha

    return kernel


def periodic(period=1.0, lengthscale=1.0, amplitude=1.0):
    """As an RBF on the unit circles that the coordinates wind around."""

    def wound(x):
        angles = 2 * np.pi * x / np.asarray(period)
        return np.hstack([f(angles) / np.asarray(lengthscale) for f in (np.cos, np.sin)])

    return lambda a, b: rbf(1.0, amplitude)(wound(a), wound(b))


def gp_joint(kernel, noise, x, y, query):
    """The mean and covariance of f, for one noise or one for each point."""
    k = kernel(x, query)
    solved = np.linalg.solve(kernel(x, x) + np.eye(len(x)) * np.square(noise), k)
    return y @ solved, kernel(query, query) - k.T @ solved


def logistic_steps(kernel, ridge, largest, classes, x, y, query, steps):
    """The scores of the context and then the queries, after each of Nesterov's steps."""
    k, two = kernel(np.vstack([x, query]), x), classes == 2
    labels = np.eye(classes)[y.astype(int)][:, int(two) :]
    top = ridge + largest / (4 if two else 2)
    beta = (np.sqrt(top) - np.sqrt(ridge)) / (np.sqrt(top) + np.sqrt(ridge))
    f = v = np.zeros((len(k), labels.shape[1]))
    for _ in range(steps):
        g = f + beta * v
        p = special.expit(g) if two else special.softmax(g, axis=1)
        v = beta * v + (k @ (labels - p[: len(x)]) / len(x) - ridge * g) / top
        yield (f := f + v)


def logistic(kernel, ridge, x, y, query):
    """scikit-learn's probabilities, on features whose inner products are the kernel."""
    from sklearn.linear_model import LogisticRegression

    values, vectors = np.linalg.eigh(kernel(*2 * [np.vstack([x, query])]))
    features = (vectors * np.sqrt(np.maximum(values, 0)))[:, values > 1e-13 * values.max()]
    options = {"fit_intercept": False, "solver": "newton-cg", "tol": 1e-11}
    fit = LogisticRegression(C=1 / (len(x) * ridge), **options).fit(features[: len(x)], y)
    return fit.predict_proba(features[len(x) :])


def online_ridge(penalty, decay, x, y):
    """Each label's prediction from those before it, by a new least-squares fit each time."""
    x, labels = np.asarray(x, float), np.asarray(y, float).reshape(len(y), -1)
    rows, below = np.hstack([x, labels]), penalty**0.5 * np.eye(d := x.shape[1], d + len(labels.T))

    def at(t):
        both = np.vstack([np.sqrt(float(decay) ** np.arange(t)[::-1, None]) * rows[:t], below])
        units = np.linalg.norm(both[:, :d], axis=0)
        return x[t] / units @ np.linalg.lstsq(both[:, :d] / units, both[:, d:], rcond=0)[0]

    return np.reshape([at(t) for t in range(len(y))], np.shape(y))


def online_sgd(step_size, decay, x, y):
    x, labels = np.asarray(x, float), np.asarray(y, float).reshape(len(y), -1)
    w, found = np.zeros((x.shape[1], labels.shape[1])), []
    for point, label in zip(x, labels, strict=True):
        found.append(point @ w)
        w = decay * w + step_size * np.outer(point, label - decay * point @ w)
    return np.reshape(found, np.shape(y))


def poisson_laplace(kernel, mean, x, y, query):
    """The latent means and variances at the queries, and the log evidence, by damped Newton."""
    gram, k, a = kernel(x, x), kernel(x, query), np.zeros(len(y))

    def objective(a):
        f = mean + gram @ a
        with np.errstate(over="ignore"):
            return np.sum(y * f - np.exp(f) - special.gammaln(y + 1) - a * (f - mean) / 2)

    for _ in range(200):
        rate = np.exp(mean + gram @ a)
        step = np.linalg.solve(matrix := np.eye(len(y)) + rate[:, None] * gram, y - rate - a)
        while not objective(a + step) >= objective(a) - 1e-6:
            step /= 2
        a += step
    explained = np.sum(k * np.linalg.solve(matrix, rate[:, None] * k), axis=0)
    evidence = objective(a) - np.linalg.slogdet(matrix)[1] / 2
    return mean + a @ k, np.diag(kernel(query, query)) - explained, evidence


def noisy_gp(kernel, noises, x, y, query):
    """The moments of the function itself, given a noise for each point."""
    weights = np.linalg.solve(kernel(x, x) + np.diag(noises**2), kernel(x, query))
    variance = np.diag(kernel(query, query)) - np.sum(weights * kernel(x, query), axis=0)
    return np.stack([y @ weights, variance])


def inducing_gp(kernel, noise, z, x, y, query, eps=2.0**-52):
    """Titsias's prediction of the function, as a GP over the context with a kernel of low rank."""
    on_points = kernel(z, z) * (1 + (len(z) + 8) * eps * np.eye(len(z)))

    def low_rank(a, b):
        return kernel(a, z) @ np.linalg.solve(on_points, kernel(z, b))

    def missed(a):
        return np.diag(kernel(a, a) - low_rank(a, a))

    mean, variance = noisy_gp(low_rank, np.broadcast_to(noise, len(x)), x, y, query)
    return np.stack([mean, variance + missed(query)]), missed(x).mean(), missed(query)

import matplotlib.pyplot as plt
import numpy as np

import icljax as icl

# The prompt: 20 noisy points on a curve, and a grid of inputs at which to predict.
rng, grid = np.random.default_rng(0), np.linspace(-4, 4, 200)
x = rng.uniform(-3, 3, 20)
prompt = icl.Prompt(x, np.sin(2 * x) + rng.normal(0, 0.2, 20), query=grid)

# A transformer whose weights are written down to do Gaussian process regression.
kernel = icl.kernels.RBF(lengthscale=0.8)
model = icl.construct.gp(kernel, noise=0.2, dim=1, depth=32, max_context=20)
out, exact = icl.predict(model, prompt), icl.reference.gp(kernel, 0.2, prompt)

plt.figure(figsize=(8, 3), layout="constrained")
plt.plot(prompt.x, prompt.y, "k.", label="examples")
plt.plot(grid, out.mean, label="transformer")
plt.fill_between(grid, out.quantile(0.05), out.quantile(0.95), alpha=0.2, label="its 90% interval")
plt.plot(grid, exact.mean, "k:", label="exact answer")
plt.legend(loc="upper center", ncols=4)
plt.savefig("quickstart.png")

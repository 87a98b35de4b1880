"""The figures that other papers report.

Unless a comment names another paper, they are from Kang, Lee and Cheng (arXiv 2605.26713), and the
values of ln TV are read from the vector graphics of their plots.
"""

DEPTHS, BINS = (2, 4, 8, 16, 32), (16, 32, 64, 128, 256)

# Continuous ln TV with 256 bins and no normalisation, by family, mode and depth.
BY_DEPTH = {
    ("linear", "theory"): (-0.77, -1.59, -2.88, -3.98, -4.19),
    ("linear", "learnable"): (-0.99, -2.60, -4.09, -4.14, -4.22),
    ("rbf", "theory"): (-0.67, -1.05, -2.00, -2.71, -2.86),
    ("rbf", "learnable"): (-0.68, -1.45, -2.32, -2.53, -3.07),
}
# The same for the learnable mode at depth 32, by family and number of bins.
BY_BINS = {
    "linear": (-1.48, -2.14, -2.83, -3.48, -4.22),
    "rbf": (-1.74, -2.32, -2.76, -2.92, -3.07),
}
# Bin ln TV in 8 dimensions at depth 32, trained on 64 to 128 points, by attention and test size.
D8_SIZES = (100, 150, 200)
D8 = {"unnormalised": (-2.54, -0.21, -0.41), "normalised": (-2.77, -2.56, -2.37)}
# Bin ln TV in 16 dimensions, by depth, longest training context and test size.
D16_SIZES = (64, 128, 256, 512, 960)
D16 = {
    (8, 128): (-2.90, -2.61, -2.05, -1.69, -1.44),
    (8, 256): (-2.45, -2.67, -2.28, -1.92, -1.65),
    (8, 512): (-2.14, -2.43, -2.31, -2.03, -1.80),
    (16, 128): (-3.21, -2.91, -2.31, -1.89, -1.60),
    (16, 256): (-2.90, -3.02, -2.65, -2.20, -1.79),
    (16, 512): (-2.56, -2.83, -2.76, -2.49, -2.05),
    (32, 128): (-3.38, -3.09, -2.50, -2.03, -1.68),
    (32, 256): (-3.07, -3.22, -2.81, -2.30, -1.86),
    (32, 512): (-2.70, -2.99, -2.97, -2.61, -2.14),
}
# CRPS and 90% coverage in 16 dimensions, trained to 256 points, by depth and test size.
CALIBRATION = {
    (8, 256): (0.318, 0.890),
    (16, 256): (0.310, 0.901),
    (32, 256): (0.307, 0.905),
    (8, 1024): (0.271, 0.848),
    (16, 1024): (0.262, 0.877),
    (32, 1024): (0.258, 0.897),
}
# CRPS under their mixture prior in 16 dimensions, by test size: the best of depths 8, 16 and 32.
MIXTURE_CRPS = {128: 0.411, 256: 0.378, 512: 0.365, 1024: 0.343}
# TNP-D's mean log density on RBF tasks (Nguyen and Grover, arXiv 2207.04179, Table 1).
TNP_D = 1.39
# The best loss above the oracle's, by the law of the noise (Vladymyrov et al., arXiv 2402.14180,
# Table 1).
MIXED_NOISE = {"U(0, 5)": 0.047, "{1, 3}": 0.010, "{1, 3, 5}": 0.035}


def at(points: tuple, values: tuple | None, point: int) -> float | None:
    return values[points.index(point)] if values and point in points else None

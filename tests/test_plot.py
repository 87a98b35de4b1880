import helpers
import numpy as np
import pytest
from matplotlib.figure import Figure

import icljax as icl

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.slow]


def test_plots_show_the_numbers_that_they_are_given():
    trace = icl.trace(icl.construct.least_squares(2, 3), helpers.prompt())
    registers, attention, calibration = Figure().subplots(1, 3)
    (line,) = icl.plot.registers(trace, "fit", ax=registers).lines
    helpers.close(line.get_ydata(), trace["fit"][:, -1, -1, 0], 0)
    (image,) = icl.plot.attention(trace, 1, ax=attention).images
    helpers.close(np.asarray(image.get_array()), trace.attention[0][-1, 0], 0)
    icl.plot.calibration(icl.Gaussian([0, 0, 0, 0], 1), [-1, 1, 2, 3], ax=calibration)
    assert calibration.lines[1].get_ydata()[50] == 0.25


def test_small_counts_are_covered_and_calibrated():
    out = icl.Counts(icl.GaussianMixture([[0.0]], [[-3.5]], [[0.01]]))
    y = [[0]] * 97 + [[1]] * 3  # as often as they are predicted
    assert icl.analysis.coverage(out, y).ravel().tolist() == [1] * 97 + [0] * 3
    line = icl.plot.calibration(out, y, ax=Figure().subplots()).lines[1]
    helpers.close(line.get_ydata(), line.get_xdata(), 0.01)

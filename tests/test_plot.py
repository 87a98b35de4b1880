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

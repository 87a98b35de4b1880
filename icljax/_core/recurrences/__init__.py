"""Attention whose memory is a state of fixed size, with a file for each rule."""

from icljax._core.recurrences.base import Recurrence, Rows, along, ignoring
from icljax._core.recurrences.delta import Delta
from icljax._core.recurrences.linear import Linear
from icljax._core.recurrences.ridge import Ridge, checked_penalty

"""Read users' files. `gradients.py` is the way in, and only text and tables import pandas."""

from olu.analysis.reading.gradients import read_gradients as read_gradients

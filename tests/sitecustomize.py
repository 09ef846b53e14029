"""Run by pytest's own process, and at the start of each Python that a test launches."""

import gc

gc.set_threshold(200_000)  # frequent collections are a third of the time to import and to trace

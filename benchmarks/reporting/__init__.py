"""The report: curves from runs, their scores, tables and the figure."""

"""The files of a run directory, and their migrations. This package deals with arrays and tables, not devices."""

"""The papers' protocols, baselines, tables and figures. This package requires the `train` extra."""

"""Shared test helpers, including fake hardware on which the real libraries run."""

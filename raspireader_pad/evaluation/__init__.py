"""Error rates by ISO/IEC 30107-3, calibration, and evaluation reports."""

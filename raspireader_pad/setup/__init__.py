"""Reader commissioning: health checks, geometry calibration, data collection and the setup page."""

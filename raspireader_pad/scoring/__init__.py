"""The model format, score fusion, and the Detector that runs a model."""

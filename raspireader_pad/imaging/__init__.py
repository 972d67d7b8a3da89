"""Validation and preprocessing of camera frames into the crops and clips that members score."""

"""Texture descriptors of still images and of clips."""

from raspireader_pad.descriptors.registry import DESCRIPTORS, describe

__all__ = ["DESCRIPTORS", "describe"]

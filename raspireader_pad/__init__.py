"""Fingerprint presentation attack detection for the RaspiReader."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# ONNX Runtime sends telemetry unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from raspireader_pad.datasets.storage import load_presentation
    from raspireader_pad.errors import PadError
    from raspireader_pad.presentation import Presentation
    from raspireader_pad.scoring.detector import Detector
    from raspireader_pad.service.async_client import AsyncClient
    from raspireader_pad.service.client import Client
    from raspireader_pad.service.messages import Guidance
    from raspireader_pad.verdict import Result

__all__ = [
    "AsyncClient",
    "Client",
    "Detector",
    "Guidance",
    "PadError",
    "Presentation",
    "Result",
    "load_presentation",
]

# Imported lazily, so that a program that uses only Client loads no imaging library.
_EXPORT_MODULES = {
    "AsyncClient": "service.async_client",
    "Client": "service.client",
    "Detector": "scoring.detector",
    "Guidance": "service.messages",
    "PadError": "errors",
    "Presentation": "presentation",
    "Result": "verdict",
    "load_presentation": "datasets.storage",
}


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORT_MODULES[name]}"), name)

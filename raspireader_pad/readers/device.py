"""Open and close `Picamera2` objects with the right tuning, and without leaking descriptors or buffers."""

import gc
import itertools
import os
import weakref
from typing import Any

from raspireader_pad.errors import ConfigError
from raspireader_pad.memory_lock import warn_if_swappable
from raspireader_pad.profile import Processing, normalize_camera_id
from raspireader_pad.readers.tuning import Tuning, build_tuning_overrides

_CLOSES_PER_COLLECTION = 16
_close_counter = itertools.count(1)
# libcamera has one camera manager in a process. If it is running, it has loaded this tuning.
_active_tuning = Tuning({})


class DeviceError(Exception):
    """The message is a predicate whose subject is the camera."""


def require_picamera2() -> Any:
    try:
        import picamera2
    except ImportError as error:
        raise ConfigError(
            f"the cameras need picamera2 and libcamera ({error}); install python3-picamera2 with apt,"
            " and create the virtual environment with --system-site-packages"
        ) from error
    return picamera2


def list_camera_ids() -> list[str]:
    """Return the ids of the attached cameras in index order, without opening them."""
    return [camera["Id"] for camera in require_picamera2().Picamera2.global_camera_info()]


def open_device(camera_id: str, processing: Processing) -> Any:
    """Return an open `Picamera2`, which `close_device` must close. It can raise any library error."""
    device_class = require_picamera2().Picamera2
    warn_if_swappable()
    _activate_tuning(device_class, processing)
    # Indices shift when a camera is disconnected, so select by id.
    cameras = device_class.global_camera_info()
    sockets = [normalize_camera_id(camera["Id"]) for camera in cameras]
    if normalize_camera_id(camera_id) not in sockets:
        found = ", ".join(camera["Id"] for camera in cameras) or "none"
        raise DeviceError(f"is missing: its id is {camera_id}; found {found}")
    index = sockets.index(normalize_camera_id(camera_id))
    platform, model = device_class.platform.name.lower(), cameras[index]["Model"]
    if not _active_tuning.supports_sensor(platform, model):
        _active_tuning.invalidate()  # the next attempt searches again
        raise DeviceError(
            f"has no readable tuning file rpi/{platform}/{model}.json in /usr/share/libcamera/ipa,"
            " so its adaptive processing cannot be disabled; repair the file, or set adaptive_contrast and"
            " adaptive_lens_shading to true in the profile"
        )
    return _construct_device(device_class, index)


def close_device(device: Any) -> None:
    from picamera2.allocators import Allocator

    device.close()
    # `close` opens a new DMA heap, and the object is in reference cycles, so it would stay open.
    device.allocator = Allocator()
    # picamera2's threads leave their selectors in cycles too. A collection is too slow for every switch.
    if next(_close_counter) % _CLOSES_PER_COLLECTION == 0:
        gc.collect()


def _construct_device(device_class: Any, index: int) -> Any:
    """Call the constructor, and release what it has acquired if it fails, which picamera2 does not do."""
    from picamera2.allocators import DmaAllocator

    allocator = DmaAllocator()  # otherwise it is created last, when a failure leaves the camera registered
    device = device_class.__new__(device_class)
    try:
        device.__init__(index, allocator=allocator)
    except BaseException as error:
        if (pipe := getattr(device, "notifymeread", None)) and not pipe.closed:
            pipe.close()
            os.close(device.notifyme_w)
        if getattr(device, "is_open", False):
            device.is_open = False
            device.camera.release()
        device.camera = None  # it keeps the camera manager running
        # The tracebacks' frames refer to the allocator and to libcamera's objects.
        cause = str(error.__cause__ or error)
        if not isinstance(error, Exception):
            raise
    else:
        return device
    del allocator
    raise RuntimeError(cause)


def _activate_tuning(device_class: Any, processing: Processing) -> None:
    """Restart the camera manager if it has another tuning, because it reads the files only at its start."""
    import libcamera

    global _active_tuning
    overrides = build_tuning_overrides(processing)
    if overrides == _active_tuning.overrides and _active_tuning.is_intact:
        return
    tuning = Tuning(overrides)
    old_manager = weakref.ref(libcamera.CameraManager.singleton())
    tuning.export_search_path()
    device_class._cm.reset()
    if old_manager() is not None:  # it stops when its last reference is dropped
        gc.collect()
        device_class._cm.reset()
    if old_manager() is not None:
        _active_tuning.export_search_path()
        raise DeviceError(
            "cannot apply the profile's processing while this process has a camera open with other settings;"
            " restart the program"
        )
    _active_tuning = tuning

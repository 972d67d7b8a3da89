"""A fake libcamera module on which the real picamera2 runs without a Pi.

A camera's source is a BGR or grey uint8 array of any size, or a function from the start of the exposure
(time.monotonic_ns) to one. It is resized to each stream's size.

Modelled: the modes, limits and ids of five sensors on a Pi 4 and a Pi 5, byte order, row padding, flips,
exposure, a focus motor, the lores stream, buffer starvation, frame latency, exclusive acquire, a multiplexer,
and the faults that `CameraModule` lists. The camera manager lives while it is referenced, and reads the
tuning files at its start. Each stage of the image processor has a crude effect on the pixels.
Not modelled: white balance and crops (echoed in metadata, never applied to pixels), raw pixels, the time that
a camera takes to open, SyncMode, encoders and previews.
"""

import collections
import copy
import dataclasses
import enum
import mmap
import os
import sys
import tempfile
import threading
import time
import types
import weakref
from types import SimpleNamespace

import cv2
import numpy as np

from support import fake_isp
from support.sensors import SENSORS, build_camera_id

REFERENCE_EXPOSURE_US = 10_000  # reproduces a source's brightness unchanged
SHARPEST_LENS_POSITION = 8.25
RAW_FORMATS = {depth: f"SRGGB{depth}" + "_CSI2P" * (depth > 8) for depth in (8, 10, 12)}
# Format name: (bytes per pixel in the first plane, conversion from BGR).
FORMATS = {
    "RGB888": (3, None),
    "BGR888": (3, cv2.COLOR_BGR2RGB),
    "XRGB8888": (4, cv2.COLOR_BGR2BGRA),
    "XBGR8888": (4, cv2.COLOR_BGR2RGBA),
    "YUV420": (1, cv2.COLOR_BGR2YCrCb),
    **{name: (depth / 8, None) for depth, name in RAW_FORMATS.items()},
}

PixelFormat = str
StreamRole = enum.Enum("StreamRole", "Raw StillCapture VideoRecording Viewfinder")
ControlType = enum.Enum("ControlType", "Other Rectangle Size")
Orientation = enum.Enum(
    "Orientation",
    "Rotate0 Rotate0Mirror Rotate180 Rotate180Mirror Rotate90 Rotate90Mirror Rotate270 Rotate270Mirror",
)
FLIPS = {Orientation.Rotate0Mirror: 1, Orientation.Rotate180Mirror: 0, Orientation.Rotate180: -1}
FrameMetadata = SimpleNamespace(Status=enum.Enum("Status", "Success Error Cancelled"))
Size = dataclasses.make_dataclass("Size", ["width", "height"])
Rectangle = dataclasses.make_dataclass("Rectangle", ["x", "y", "width", "height"])
SensorConfiguration = SimpleNamespace
ControlId = collections.namedtuple("ControlId", "name type")
ControlInfo = collections.namedtuple("ControlInfo", "min max default")


def _create_control_id(name):
    return ControlId(name, ControlType.Rectangle if name.startswith("ScalerCrop") else ControlType.Other)


controls = SimpleNamespace(
    draft=SimpleNamespace(
        NoiseReductionModeEnum=enum.IntEnum("Noise", "Off Fast HighQuality Minimal", start=0)
    ),
    **{
        name: _create_control_id(name)
        for name in ("ExposureTime", "ExposureTimeMode", "AnalogueGain", "AnalogueGainMode")
    },
)


class Transform:
    def __init__(self, other=None, *, hflip=False, vflip=False, transpose=False):
        self.hflip, self.vflip, self.transpose = bool(hflip), bool(vflip), bool(transpose)
        if other is not None:
            vars(self).update(vars(other))

    def __str__(self):
        return f"<Transform {vars(self)}>"


class ColorSpace:
    YcbcrEncoding = SimpleNamespace(Null=None)
    Range = SimpleNamespace(Full="full")

    def __init__(self, other):
        if isinstance(other, str):
            self.primaries = self.transferFunction = self.ycbcrEncoding = self.range = other
        else:
            vars(self).update(vars(other))

    def __str__(self):
        return f"<ColorSpace {self.primaries}>"

    Raw = classmethod(lambda cls: cls("Raw"))
    Sycc = classmethod(lambda cls: cls("Sycc"))
    Smpte170m = classmethod(lambda cls: cls("Smpte170m"))
    Rec709 = classmethod(lambda cls: cls("Rec709"))


class FrameBuffer:
    Plane = SimpleNamespace

    def __init__(self, planes):
        # The mapping holds a descriptor, so a referenced buffer stays allocated, as in libcamera.
        self.planes = planes
        self.metadata = SimpleNamespace(status=FrameMetadata.Status.Success)
        self.memory = np.frombuffer(mmap.mmap(planes[0].fd, planes[0].length), np.uint8)


class Request:
    Status = enum.Enum("Status", "Pending Complete Cancelled")

    def __init__(self, camera, cookie):
        self.camera, self.cookie, self.buffers = camera, cookie, {}
        self.reuse()

    def reuse(self):
        self.status, self.controls, self.metadata = self.Status.Pending, {}, {}

    def add_buffer(self, stream, buffer):
        self.buffers[stream] = buffer

    def set_control(self, control, value):
        self.controls[control] = value


class StreamConfiguration:
    """Also acts as its own Stream."""

    stream = configuration = property(lambda self: self)

    def __init__(self, camera, role):
        self.camera, self.role = camera, role

    @property
    def formats(self):
        modes = self.camera.module.sensor.modes
        return SimpleNamespace(
            pixel_formats=sorted({RAW_FORMATS[mode.bit_depth] for mode in modes}),
            sizes=lambda name: [Size(*mode.size) for mode in modes if RAW_FORMATS[mode.bit_depth] == name],
        )

    def write_frame(self, bgr, memory):
        width, height = self.size.width, self.size.height
        image = bgr if bgr.shape[:2] == (height, width) else cv2.resize(bgr, (width, height))
        conversion = FORMATS[self.pixel_format][1]
        if conversion is not None:
            image = cv2.cvtColor(image, conversion)
        rows = memory[: self.stride * height].reshape(height, self.stride)
        if self.pixel_format == "YUV420":
            rows[:, :width] = image[..., 0]
            chroma = memory[self.stride * height :].reshape(2, height // 2, self.stride // 2)
            chroma[..., : width // 2] = image[::2, ::2, 2], image[::2, ::2, 1]
        else:
            rows[:, : image[0].size] = image.reshape(height, -1)


class CameraConfiguration(list):
    Status = enum.Enum("Status", "Valid Adjusted Invalid")
    at = list.__getitem__

    def validate(self):
        for stream in self:
            if stream.role is StreamRole.Raw:
                stream.pixel_format = RAW_FORMATS[self.sensor_config.bit_depth]
                stream.size = copy.copy(self.sensor_config.output_size)
            if stream.pixel_format not in FORMATS:
                raise NotImplementedError(f"fake_libcamera has no format {stream.pixel_format}")
            is_planar = stream.pixel_format == "YUV420"
            row_bytes, alignment = (
                int(stream.size.width * FORMATS[stream.pixel_format][0]),
                64 if is_planar else 32,
            )
            stream.stride = row_bytes + -row_bytes % alignment
            stream.frame_size = stream.stride * stream.size.height * (3 if is_planar else 2) // 2
        return self.Status.Valid


class CameraModule:
    """The hardware. `source`, `id` and these fault attributes may be set at any time.

    `stalled`: the stream delivers no frames until it is restarted. `unplugged`: stalled, and not listed.
    `metadata_overrides`: values that replace the true metadata. `responsive`: calls block while it is clear.
    `acquired`: set it to simulate another process. `get_port`: the position of a GPIO multiplexer, or None.
    """

    def __init__(self, camera_id, sensor, source):
        self.id, self.sensor, self.source, self.stalled = camera_id, sensor, source, False
        self.unplugged, self.metadata_overrides, self.responsive = False, {}, threading.Event()
        self.responsive.set()
        self.acquired, self.config, self.mode = False, None, sensor.modes[-1]
        self.get_port = lambda: 0
        self.cpu_time_s = 0.0  # spent by the current stream on rendering frames
        self.enabled_stages = None  # of the image processor, in the last stream
        self.queue, self.stopped = collections.deque(), threading.Event()


class Camera:
    """libcamera's handle on a module. Like streams and requests, it keeps the camera manager running."""

    def __init__(self, manager, module):
        self._manager, self.module, self.id = manager, module, module.id
        properties = {"Model": module.sensor.model, "Location": 2, "Rotation": 0, "ColorFilterArrangement": 0}
        properties["PixelArraySize"] = Size(*module.sensor.modes[-1].size)
        self.properties = {_create_control_id(name): value for name, value in properties.items()}

    def __eq__(self, other):
        return self.module is other.module

    @property
    def controls(self):
        return {_create_control_id(name): ControlInfo(*values) for name, values in self._get_limits().items()}

    def _get_limits(self):
        sensor, mode = self.module.sensor, self.module.mode
        field = Rectangle(*mode.crop)
        limits = {
            "FrameDurationLimits": (round(1e6 / mode.fps), 1_000_000, 33333),
            "ExposureTime": (sensor.min_exposure_us, 1_000_000, 20000),
            "AnalogueGain": (*sensor.gain_limits, 1.0),
            "ExposureTimeMode": (0, 1, 0),
            "AnalogueGainMode": (0, 1, 0),
            "AeEnable": (False, True, True),
            "Brightness": (-1.0, 1.0, 0.0),
            "Contrast": (0.0, 32.0, 1.0),
            "Sharpness": (0.0, 16.0, 1.0),
            "NoiseReductionMode": (0, 4, 0),
            "ScalerCrop": (Rectangle(0, 0, 64, 64), field, field),
        }
        if not sensor.is_monochrome:
            limits |= {"AwbEnable": (False, True, None), "ColourGains": (0.0, 32.0, None)}
        if sensor.has_focus_motor:
            limits |= {"AfMode": (0, 2, 0), "LensPosition": (0.0, 15.0, 1.0)}
        if self._manager.platform == "pisp":
            limits["ScalerCrops"] = (field, field, field)
        return limits

    def acquire(self):
        self.module.responsive.wait()
        if self.module.acquired:
            raise RuntimeError("Failed to acquire camera: Device or resource busy")
        self.module.acquired = True

    def release(self):
        self.module.acquired, self.module.config = False, None

    def generate_configuration(self, roles):
        return CameraConfiguration(StreamConfiguration(self, role) for role in roles)

    def configure(self, config):
        module, sensor_config = self.module, config.sensor_config
        if self._manager.multiplexer and any(
            other.config for other in self._manager.modules if other is not module
        ):
            raise RuntimeError("Failed to configure camera: Device or resource busy")
        key = dataclasses.astuple(sensor_config.output_size), sensor_config.bit_depth
        module.mode = next(mode for mode in module.sensor.modes if (mode.size, mode.bit_depth) == key)
        module.config = config

    def create_request(self, cookie):
        return Request(self, cookie)

    def queue_request(self, request):
        self.module.queue.append(request)

    def start(self, initial_controls):
        module = self.module
        settings = {control.name: value for control, value in initial_controls.items()}
        processor = fake_isp.ImageProcessor(self._manager.tunings[module], settings, self._manager.platform)
        module.enabled_stages = processor.enabled_stages
        module.stopped.clear()
        arguments = settings, processor, module.get_port()
        self._thread = threading.Thread(target=self._run_stream, args=arguments, daemon=True)
        self._thread.start()

    def stop(self):
        self.module.responsive.wait()
        self.module.stopped.set()
        self._thread.join()
        self.module.queue.clear()

    def _run_stream(self, settings, processor, port):
        module, limits = self.module, self._get_limits()

        def get_clamped(name, default):
            return min(max(settings.get(name) or default, limits[name][0]), limits[name][1])

        # Only the sensor that was selected at the start has been programmed to stream.
        while not (module.stalled or module.unplugged) and port is not None and module.get_port() == port:
            period_us = max(limits["FrameDurationLimits"][0], settings.get("FrameDurationLimits", (0,))[0])
            start_ns, module.cpu_time_s = time.monotonic_ns(), time.thread_time()
            request = module.queue.popleft() if module.queue else None  # no free buffer: frame lost
            if request:
                exposure_us = min(get_clamped("ExposureTime", REFERENCE_EXPOSURE_US), period_us)
                metadata = {
                    "SensorTimestamp": start_ns + exposure_us * 1000,
                    "ExposureTime": exposure_us,
                    "FrameDuration": period_us,
                    "AnalogueGain": get_clamped("AnalogueGain", 1.0),
                    "ScalerCrop": settings.get("ScalerCrops", [settings.get("ScalerCrop")])[0]
                    or limits["ScalerCrop"][1],
                }
                if "ColourGains" in limits:
                    metadata["ColourGains"] = settings.get("ColourGains", (1.0, 1.0))
                if "LensPosition" in limits:
                    metadata["LensPosition"] = min(settings.get("LensPosition", 1.0), 15.0)
                self._expose_frame(request, start_ns, metadata, processor)
                request.metadata = {
                    _create_control_id(name): value
                    for name, value in (metadata | module.metadata_overrides).items()
                }
                settings.update((control.name, value) for control, value in request.controls.items())
            if module.stopped.wait(period_us / 1e6 - (time.monotonic_ns() - start_ns) / 1e9):
                return
            if request and not module.stalled:
                self._manager.complete_request(request)

    def _expose_frame(self, request, start_ns, metadata, processor):
        source, orientation = self.module.source, self.module.config.orientation
        image = source(start_ns) if callable(source) else source
        if defocus := abs(metadata.get("LensPosition", SHARPEST_LENS_POSITION) - SHARPEST_LENS_POSITION):
            image = cv2.GaussianBlur(image, (0, 0), min(0.3 + 0.5 * defocus, 3))
        brightness = metadata["AnalogueGain"] * metadata["ExposureTime"] / REFERENCE_EXPOSURE_US
        if abs(brightness - 1) > 0.001:
            image = cv2.convertScaleAbs(image, alpha=brightness)
        if image.ndim == 2:
            image = cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)
        image = processor.process_frame(image)
        if orientation in FLIPS:
            image = cv2.flip(image, FLIPS[orientation])
        for stream, buffer in request.buffers.items():
            if stream.role is not StreamRole.Raw:
                stream.write_frame(image, buffer.memory)


class CameraManager:
    _hardware = None  # the constructor's arguments
    _get_instance = staticmethod(lambda: None)  # a weak reference

    @classmethod
    def singleton(cls):
        manager = cls._get_instance() or cls(*cls._hardware)
        cls._get_instance = weakref.ref(manager)
        return manager

    def __init__(self, modules, multiplexer, platform):
        self.modules, self.multiplexer, self.platform = modules, multiplexer, platform
        self.tunings = {module: fake_isp.load_tuning(platform, module.sensor) for module in modules}
        self.event_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        weakref.finalize(self, os.close, self.event_fd).atexit = False
        self._ready_requests, self._lock = [], threading.Lock()

    @property
    def cameras(self):
        return [Camera(self, module) for module in self.modules if not module.unplugged]

    def complete_request(self, request):
        request.status = Request.Status.Complete
        with self._lock:
            self._ready_requests.append(request)
            os.eventfd_write(self.event_fd, 1)

    def get_ready_requests(self):
        with self._lock:
            requests, self._ready_requests = self._ready_requests, []
            if requests:
                os.eventfd_read(self.event_fd)
        return requests


class _MemoryHeap:
    """Replaces the kernel's DMA heap with ordinary memory for picamera2's allocator."""

    def __init__(self):
        self._fd = os.open(os.devnull, os.O_RDONLY)

    def alloc(self, name, size):
        with tempfile.TemporaryFile() as file:  # portable CPython builds have no os.memfd_create
            fd = os.dup(file.fileno())
        os.ftruncate(fd, size)
        return SimpleNamespace(get=lambda: fd, isValid=lambda: True)

    def close(self):
        os.close(self._fd)


class _NameEchoNamespace:
    def __getattr__(self, name):
        return name


def install_cameras(sources, multiplexer=False, sensors=None, board="pi4"):
    """Attach one `CameraModule` per source and return them, in Picamera2(n) order.

    `sensors` has a key of `SENSORS` for each source. `multiplexer` is one that the kernel switches.

    Call it before importing picamera2. Call it again, with every Picamera2
    closed, for a fresh set of cameras.
    """
    module = sys.modules[__name__]
    if sys.modules.setdefault("libcamera", module) is not module:
        raise RuntimeError("another libcamera is already imported")
    module._libcamera = module
    kms = types.ModuleType("pykms")
    kms.PixelFormat = kms.PixelFormats = _NameEchoNamespace()
    sys.modules.setdefault("pykms", kms)
    modules = [
        CameraModule(build_camera_id(board, index, SENSORS[name], multiplexer), SENSORS[name], source)
        for index, (source, name) in enumerate(
            zip(sources, sensors or ["ov5647"] * len(sources), strict=True)
        )
    ]
    platform = {"pi4": "vc4", "pi5": "pisp"}[board]
    CameraManager._hardware, CameraManager._get_instance = (modules, multiplexer, platform), lambda: None
    fake_isp.install_stock_tunings()

    from picamera2 import Picamera2, Platform
    from picamera2.allocators import dmaallocator

    dmaallocator.DmaHeap = _MemoryHeap
    dmaallocator.fcntl = SimpleNamespace(ioctl=lambda *_: 0)
    Picamera2.platform = Platform[platform.upper()]
    Picamera2._cm.reset()
    return modules

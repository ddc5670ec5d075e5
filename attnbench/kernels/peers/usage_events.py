"""ONNX Runtime and OpenVINO send usage events to their makers as they load. Import them only through here."""

import os
import sys
from functools import cache
from types import ModuleType


@cache
def import_onnxruntime() -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read as it starts; the call below alone would come too late
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


@cache
def import_openvino() -> ModuleType:
    """Where its telemetry package cannot be imported, OpenVINO keeps a stub that sends nothing in its place."""
    name = "openvino_telemetry"
    loaded = sys.modules.get(name)
    sys.modules[name] = None  # type: ignore[assignment]
    try:
        import openvino
    finally:
        del sys.modules[name]
        if loaded:
            sys.modules[name] = loaded
    return openvino

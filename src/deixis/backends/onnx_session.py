"""Running an ONNX graph on the CPU, in ONNX Runtime or in OpenVINO."""

import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from deixis.core.errors import CheckpointError, DeixisError, import_extra, translate_errors

_RunFunction = Callable[[dict[str, Any]], list[Any]]
_StartedSession = tuple[_RunFunction, list[str], list[str]]  # with the names of inputs and outputs


def import_onnxruntime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # telemetry starts at import
    onnxruntime = import_extra("onnxruntime", "onnx")
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def _start_onnxruntime(path: Path) -> _StartedSession:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # errors are raised, so do not also log them
    options.enable_mem_pattern = False  # it would keep a plan, and its memory, for every shape
    options.add_session_config_entry("session.force_spinning_stop", "1")  # torch runs in between
    session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    inputs, outputs = ([x.name for x in xs] for xs in (session.get_inputs(), session.get_outputs()))
    return lambda feed: session.run(None, feed), inputs, outputs


def _start_openvino(path: Path) -> _StartedSession:
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")  # telemetry starts at import
    openvino = import_extra("openvino", "openvino")
    # By default it uses bfloat16 where the CPU has it, for boxes and sampling positions too.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    model = openvino.Core().compile_model(str(path), "CPU", settings)
    request, lock = model.create_infer_request(), threading.Lock()

    def run_request(feed: dict[str, Any]) -> list[Any]:
        with lock:
            return list(request.infer(feed).to_tuple())

    def get_names(ports: list[Any]) -> list[str]:
        """A port also inherits the tracer's names for the nodes that were optimised away."""
        return [max(port.names, key=str.isidentifier) for port in ports]

    return run_request, get_names(model.inputs), get_names(model.outputs)


RUNTIMES = {"onnxruntime": _start_onnxruntime, "openvino": _start_openvino}


def check_runtime(name: str | None) -> str:
    if name is None:
        return "onnxruntime"
    if name not in RUNTIMES:
        raise DeixisError(f"runtime must be {' or '.join(RUNTIMES)}, got {name!r}.")
    return name


class Session:
    """A graph as a function of named tensors. It ignores those that the graph does not take."""

    def __init__(self, path: Path, runtime: str) -> None:
        self._path, self._runtime = path, runtime
        # The runtimes' errors share no narrower base than Exception.
        context = f"Cannot open {path} in {runtime}"
        with translate_errors(CheckpointError, context, Exception, describe=_describe_error):
            self._run, self.inputs, self.outputs = RUNTIMES[runtime](path)

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        context = f"{self._runtime} cannot run {self._path}"
        with translate_errors(DeixisError, context, Exception, describe=_describe_error):
            arrays = self._run({name: inputs[name].contiguous().numpy() for name in self.inputs})
        return dict(zip(self.outputs, map(torch.from_numpy, arrays), strict=True))


def _describe_error(error: Exception) -> str:
    return " ".join(str(error).split())[-300:]

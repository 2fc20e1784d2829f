"""The other ways to run the same weights: transformers, and its ONNX export in two runtimes.

Each starter returns a function from normalised pixels, [1, 3, H, W], to logits and boxes. The
exports get every advantage: one fixed shape, and the prompt as a constant, so that the text
encoder and the position codes are folded away.
"""

import os
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

# Both runtimes report their use unless these are set before they are imported.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

DETR = "facebook/detr-resnet-50"
CAPTION = "person. traffic light. red car. dog. cup. bicycle."  # 16 tokens
SHAPE = (800, 1333)
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "deixis-benchmarks"


def load(source):
    """transformers' model, and the inputs that it takes beside the pixels."""
    import transformers as hf

    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    if source == DETR:
        return hf.DetrForObjectDetection.from_pretrained(source).eval(), {}
    tokenizer = hf.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    model = hf.GroundingDinoForObjectDetection.from_pretrained(source).eval()
    return model, dict(tokenizer(CAPTION, return_tensors="pt"))


def export_onnx(source, shape=SHAPE):
    """The cached ONNX file of transformers' model: `pixels` in, `logits` and `boxes` out."""
    name = "detr-r50" if source == DETR else "grounding-dino-tiny"
    path = CACHE / f"{name}-{shape[0]}x{shape[1]}.onnx"
    if path.exists():
        return path
    import torch

    model, text = load(source)

    class WithPrompt(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, pixels):
            outputs = self.model(pixel_values=pixels, **text)
            return outputs.logits, outputs.pred_boxes

    CACHE.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".part")
    with (
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
        mock.patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1"),
        _constant_text_masks(model, text) if text else nullcontext(),
    ):
        torch.onnx.export(
            WithPrompt().eval(),
            (torch.zeros(1, 3, *shape),),
            unfinished,
            input_names=["pixels"],
            output_names=["logits", "boxes"],
            opset_version=17,
            dynamo=False,
        )
    return unfinished.replace(path)


def _constant_text_masks(model, text):
    """ONNX has no form for the cumulative maxima that these masks are made with."""
    from transformers.models.grounding_dino import modeling_grounding_dino as code

    name = "generate_masks_with_special_tokens_and_transfer_map"
    masks = getattr(code, name)(text["input_ids"], model.model.special_tokens)
    return mock.patch.object(code, name, return_value=masks)


def start_transformers(source, precision="float32", compiled=False):
    import torch

    model, text = load(source)
    if precision != "float32":
        model = model.to(memory_format=torch.channels_last)
    if compiled:
        torch._inductor.config.freezing = True  # folds norms and packs weights for oneDNN
        model = torch.compile(model, dynamic=False)
    autocast = partial(torch.autocast, "cpu", torch.bfloat16, enabled=precision == "bfloat16")

    def run(pixels):
        with torch.no_grad(), autocast():
            outputs = model(pixel_values=torch.from_numpy(pixels), **text)
        return outputs.logits.float().numpy(), outputs.pred_boxes.float().numpy()

    return run


def start_onnxruntime(path):
    import onnxruntime as ort

    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # others take turns
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda pixels: session.run(None, {"pixels": pixels})


def start_openvino(path, precision):
    import openvino as ov

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": {"float32": "f32", "bfloat16": "bf16"}[precision],
    }
    request = ov.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda pixels: request.infer([pixels], share_inputs=True).to_tuple()

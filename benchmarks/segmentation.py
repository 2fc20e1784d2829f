"""SAM 2.1 against transformers, and against its ONNX export in OpenVINO and ONNX Runtime.

python -m benchmarks.segmentation speed [--precision bfloat16]
python -m benchmarks.segmentation accuracy COCO_DIRECTORY [--images 20]
python -m benchmarks.segmentation mask-ap COCO_DIRECTORY [--images 20]
python -m benchmarks.segmentation memory
python -m benchmarks.segmentation parity
"""

import argparse
import resource
import statistics
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

import deixis
from benchmarks.peers import CACHE
from deixis.backends.onnx_session import import_onnxruntime
from deixis.checkpoints.download import override_hub_settings
from deixis.checkpoints.formats.sam import PRESETS
from deixis.core.atomic_write import write_atomically
from deixis.media.images import read_image

PHOTO = Path(__file__).parents[1] / "examples" / "coffee.jpg"
SIDE, BOX_COUNT = 1024, 10
FEATURE_NAMES = ["stride4", "stride8", "embedding"]


def load_reference():
    from transformers import Sam2Model

    with override_hub_settings():
        return Sam2Model.from_pretrained("facebook/sam2.1-hiera-tiny").eval()


def preprocess_image(image):
    pixels = torch.from_numpy(np.array(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR)))
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]) * 255
    return ((pixels - mean) / std).permute(2, 0, 1)[None].contiguous()


def scale_boxes(boxes, image):
    return torch.tensor(boxes * SIDE / np.tile(image.size, 2), dtype=torch.float32)[None]


def upscale_masks(logits, image):
    return (F.interpolate(torch.as_tensor(logits), image.size[::-1], mode="bilinear") > 0)[:, 0]


class Encoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixels):
        return tuple(self.model.get_image_embeddings(pixels))


class Decoder(Encoder):
    def forward(self, boxes, *features):
        outputs = self.model(image_embeddings=features, input_boxes=boxes, multimask_output=False)
        return outputs.pred_masks[0]


def export_onnx(pixels, boxes):
    """The cached encoder and decoder of transformers' model, with static shapes."""
    paths = [CACHE / f"sam2.1-tiny-{part}.onnx" for part in ("encoder", "decoder")]
    if not all(path.exists() for path in paths):
        model = load_reference()
        features = [torch.zeros(1, c, n, n) for c, n in ((32, 256), (64, 128), (256, 64))]
        parts = [
            (Encoder(model), (pixels,), ["pixels"], FEATURE_NAMES),
            (Decoder(model), (boxes, *features), ["boxes", *FEATURE_NAMES], ["logits"]),
        ]
        for path, (module, arguments, inputs, outputs) in zip(paths, parts, strict=True):
            with (
                torch.no_grad(),
                warnings.catch_warnings(action="ignore"),
                write_atomically(path) as file,
            ):
                names = {"input_names": inputs, "output_names": outputs}
                torch.onnx.export(module.eval(), arguments, file, dynamo=False, **names)
    return paths


def start_session(runtime, path, precision):
    threads = torch.get_num_threads()
    if runtime == "ONNX Runtime":
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return lambda inputs: session.run(None, inputs)
    import openvino

    hint = {"float32": "f32", "bfloat16": "bf16"}[precision]
    settings = {"INFERENCE_PRECISION_HINT": hint, "INFERENCE_NUM_THREADS": threads}
    settings["CACHE_DIR"] = str(CACHE / "openvino")  # compilation takes minutes
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()


def measure_speed(arguments):
    """From a decoded photo to ten masks of its size. The runs are interleaved."""
    image, segmenter = Image.open(PHOTO), deixis.load("sam2.1-tiny", "cpu", arguments.precision)
    corners = np.random.default_rng(0).uniform(0, 0.5, (BOX_COUNT, 2))
    boxes = np.concatenate([corners, corners + 0.45], axis=1) * np.tile(image.size, 2)
    scaled_boxes = scale_boxes(boxes, image)
    paths = export_onnx(preprocess_image(image), scaled_boxes)

    def create_stages(runtime):
        encode, decode = (start_session(runtime, path, segmenter.precision) for path in paths)

        def decode_masks(features):
            inputs = dict(zip(FEATURE_NAMES, features, strict=True))
            return upscale_masks(decode(inputs | {"boxes": scaled_boxes.numpy()})[0], image).numpy()

        return lambda x: encode({"pixels": preprocess_image(x).numpy()}), decode_masks

    stages = {"deixis": (segmenter.encode, lambda x: segmenter.segment(x, boxes).masks)}
    runtimes = ["OpenVINO"] + ["ONNX Runtime"] * (segmenter.precision == "float32")
    stages |= {runtime: create_stages(runtime) for runtime in runtimes}
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    seconds, masks = {name: [] for name in stages}, {}
    for _ in range(1 + arguments.runs):  # the first is a warm-up
        for name, (encode, decode) in stages.items():
            start, features, middle = clock(), encode(image), clock()
            masks[name] = decode(features)
            seconds[name].append((middle - start, clock() - middle))
    medians = {name: np.median(values[1:], axis=0) for name, values in seconds.items()}
    print(f"{segmenter.precision}, {torch.get_num_threads()} threads, seconds by {clock.__name__}")
    for name, (encoder, decoder) in medians.items():
        print(
            f"{name:13} encoder {encoder:.3f}  decoder {decoder:.3f}  total {encoder + decoder:.3f}"
            f"  deixis is {(encoder + decoder) / medians['deixis'].sum():.2f}x,"
            f" its decoder {decoder / medians['deixis'][1]:.2f}x;"
            f" {(masks[name] == masks['deixis']).mean():.3%} of pixels agree"
        )
    encoded, clicks = segmenter.encode(image), []
    for index in range(9):
        start = clock()
        segmenter.segment(encoded, points=(100 + 40 * index, 200))
        clicks.append(clock() - start)
    print(f"a further click: {statistics.median(clicks) * 1000:.0f} ms")


def open_coco(arguments):
    dataset = deixis.open_dataset(arguments.coco / "annotations" / "instances_val2017.json")
    return replace(dataset, samples=list(dataset)[: arguments.images])


def measure_accuracy(arguments):
    """Mean mask IoU from the ground-truth boxes."""
    segmenter, reference = deixis.load("sam2.1-tiny", "cpu", arguments.precision), load_reference()
    ious = []
    for count, sample in enumerate(open_coco(arguments), 1):
        objects = sample.detections[~sample.detections.columns["crowd"]]
        if not len(objects):
            continue
        image, expected = read_image(sample.image), objects.masks  # in sRGB, for both
        with torch.inference_mode():
            features = Encoder(reference)(preprocess_image(image))
            logits = Decoder(reference)(scale_boxes(objects.boxes, image), *features)
        masks = np.stack([segmenter.segment(image, objects).masks, upscale_masks(logits, image)])
        ious.append((masks & expected).sum((2, 3)) / (masks | expected).sum((2, 3)).clip(1))
        actual, target = np.concatenate(ious, axis=1)
        print(
            f"{count} images, {len(actual)} objects: deixis {segmenter.precision} "
            f"{actual.mean():.4f}, transformers float32 {target.mean():.4f}",
            flush=True,
        )


def measure_mask_ap(arguments):
    model, dataset = deixis.load("detr-r50", "cpu", arguments.precision), open_coco(arguments)
    print(f"{len(dataset)} images, mask AP {deixis.evaluate(dataset, model, masks=True)['AP']:.1%}")


def measure_memory(arguments):
    image = Image.open(PHOTO).resize((6000, 4000))
    corners = np.random.default_rng(0).uniform(0, 2000, (300, 2))
    segmenter = deixis.load("sam2.1-tiny", "cpu", arguments.precision)
    detections = segmenter.segment(image, np.concatenate([corners, corners + 1900], axis=1))
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{len(detections)} masks on 24 megapixels: peak RSS {peak_megabytes:.0f} MB")


def measure_parity(_):
    """The three larger architectures with random weights, at an input of 256 pixels."""
    from transformers import Sam2Config, Sam2Model

    for name, preset in list(PRESETS.items())[1:]:
        dims = [preset.embed_dim * 2**stage for stage in range(4)]
        backbone = {
            "model_type": "sam2_hiera_det_model",
            "hidden_size": dims[0],
            "embed_dim_per_stage": dims,
            "num_attention_heads_per_stage": [preset.heads * 2**stage for stage in range(4)],
            "blocks_per_stage": list(preset.depths),
            "global_attention_blocks": list(preset.global_blocks),
            "window_size_per_stage": list(preset.windows),
            "window_positional_embedding_background_size": [preset.position_side] * 2,
        }
        vision = {"backbone_config": backbone, "backbone_channel_list": dims[::-1]}
        vision["backbone_feature_sizes"] = [[side, side] for side in (64, 32, 16)]
        torch.manual_seed(0)
        config = Sam2Config(vision_config=vision, prompt_encoder_config={"image_size": 256})
        reference = Sam2Model(config).eval()
        for tensor in reference.state_dict().values():
            tensor += torch.randn_like(tensor) * 0.02
        reference.shared_image_embedding.load_state_dict(
            reference.prompt_encoder.shared_embedding.state_dict()
        )
        with tempfile.TemporaryDirectory() as directory:
            reference.save_pretrained(directory)
            network = deixis.load(directory, "cpu", "float32")._network
        pixels, box = torch.randn(1, 3, 256, 256), torch.tensor([[[30.0, 40], [200, 180]]])
        with torch.inference_mode():
            expected = reference(pixels, input_boxes=box.view(1, 1, 4))
            features = network.encode_image(pixels)
            logits, scores = network.decode_masks(features, box, torch.tensor([[2, 3]]))
            embedding = features.embedding - network.prompt_encoder.no_mask
        differences = {
            "embedding": embedding - expected.image_embeddings[2].flatten(2).mT,
            "logits": logits[:, 1:] - expected.pred_masks[0],
            "scores": scores[:, 1:] - expected.iou_scores[0],
        }
        print(name, {key: f"{x.abs().max():.1e}" for key, x in differences.items()}, flush=True)


if __name__ == "__main__":
    commands = {
        "speed": measure_speed,
        "accuracy": measure_accuracy,
        "mask-ap": measure_mask_ap,
        "memory": measure_memory,
        "parity": measure_parity,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("coco", nargs="?", type=Path)
    parser.add_argument("--images", type=int)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--runs", type=int, default=2)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    parsed = parser.parse_args()
    commands[parsed.command](parsed)

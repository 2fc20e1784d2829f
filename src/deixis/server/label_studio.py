"""A Label Studio ML backend: pre-annotations for a project's labels, through the server's queue."""

import io
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any
from xml.etree.ElementTree import Element, ParseError

from defusedxml import ElementTree
from fastapi import APIRouter, HTTPException, Request, UploadFile
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from deixis.core.masks import Rle
from deixis.core.prompt import get_label_key
from deixis.datasets.formats import brush
from deixis.server.api import run_job
from deixis.server.label_studio_client import LabelStudioClient
from deixis.server.schemas import DetectForm
from deixis.server.tasks import JobFactory
from deixis.server.worker import Worker

_CONTROL_TAGS = ("rectanglelabels", "brushlabels")
_MAX_CONFIG_LENGTH = 1_000_000


class SetupRequest(BaseModel):
    """Its `hostname` and `access_token` are ignored: no request chooses where images come from."""

    label_config: str = Field(alias="schema", max_length=_MAX_CONFIG_LENGTH)


class Task(BaseModel):
    id: int | None = None
    data: dict[str, Any]


class PredictRequest(BaseModel):
    tasks: list[Task]
    label_config: str = Field(max_length=_MAX_CONFIG_LENGTH)


@dataclass(frozen=True)
class _Control:
    """The tag of a labelling configuration that receives the predictions."""

    kind: str  # one of _CONTROL_TAGS
    name: str
    image_name: str
    data_key: str  # of the image's URL in a task's data
    threshold: str | None
    prompt: list[str] | dict[str, list[str]]
    values: dict[str, str]  # from a detection's label to the project's


def create_label_studio_router(
    client: LabelStudioClient, jobs: JobFactory, worker: Worker
) -> APIRouter:
    router, limits = APIRouter(include_in_schema=False), jobs.limits
    version = f"deixis {Path(jobs.model.name).name}"  # do not disclose local paths
    # Each request holds one downloaded image at a time.
    capacity, active_count = max(1, min(limits.queue, limits.held_bytes // limits.body_bytes)), 0

    async def predict_task(request: Request, task: Task, control: _Control) -> dict[str, Any]:
        content = await client.fetch_image(task.data.get(control.data_key), limits)
        form = DetectForm(
            image=UploadFile(io.BytesIO(content)),
            labels=[json.dumps(control.prompt)],
            threshold=control.threshold,
            masks=control.kind == "brushlabels",
            panoptic=False,
        )
        detections = await run_job(request, worker, jobs.create_detect_job, form)
        regions = await run_in_threadpool(_create_regions, detections, control)
        score = fmean(region["score"] for region in regions) if regions else 0.0
        return {"result": regions, "score": score, "model_version": version}

    @router.get("/health")
    async def get_health() -> dict[str, str]:
        return {"status": "UP"}

    @router.post("/setup")
    def set_up_project(body: SetupRequest) -> dict[str, str]:
        _parse_control(body.label_config, jobs)
        return {"model_version": version}

    @router.post("/predict")
    async def predict_tasks(request: Request, body: PredictRequest) -> dict[str, Any]:
        """A failed task fails the request: an empty prediction would be stored as "no objects"."""
        nonlocal active_count
        control = await run_in_threadpool(_parse_control, body.label_config, jobs)
        if active_count >= capacity:
            raise HTTPException(429, "The server is busy.", {"Retry-After": "1"})
        active_count += 1
        results = []
        try:
            for task in body.tasks:
                results.append(await predict_task(request, task, control))
        except HTTPException as error:
            detail = f"Task {task.id}: {error.detail}"
            raise _create_error(detail, error.status_code, error.headers) from None
        finally:
            active_count -= 1
        return {"results": results}

    return router


def _create_error(detail: str, status: int = 422, headers: Any = None) -> HTTPException:
    """Label Studio displays only the status, so the cause also goes to the log."""
    logging.getLogger("deixis").warning("A Label Studio request failed: %r", detail)
    return HTTPException(status, detail, headers)


def _parse_control(label_config: str, jobs: JobFactory) -> _Control:
    try:
        elements = list(ElementTree.fromstring(label_config).iter())
    except (ParseError, ValueError) as error:
        raise _create_error(f"label_config is not valid XML: {error}") from None
    images = {x.get("name"): x.get("value", "") for x in elements if x.tag.lower() == "image"}
    for element in elements:
        image_name, kind = element.get("toName", element.get("toname")), element.tag.lower()
        if kind in _CONTROL_TAGS and images.get(image_name, "").startswith("$"):
            prompt, values = _select_labels(element, jobs)
            data_key, threshold = images[image_name][1:], element.get("model_score_threshold")
            name = element.get("name", "")
            return _Control(kind, name, image_name, data_key, threshold, prompt, values)
    raise _create_error(
        'label_config must have a RectangleLabels or BrushLabels tag for an <Image value="$key">.'
    )


def _select_labels(
    control: Element, jobs: JobFactory
) -> tuple[list[str] | dict[str, list[str]], dict[str, str]]:
    """The prompt, and the project's label for each of the prompt's labels."""
    phrases: dict[str, list[str]] = {}
    for label in control.iter():
        if label.tag.lower() == "label" and (value := label.get("value")):
            listed = [text.strip() for text in label.get("predicted_values", "").split(",")]
            phrases[label.get("alias") or value] = list(filter(None, listed)) or [value]
    if not phrases:
        raise _create_error(f"The {control.tag} tag of label_config must contain Label tags.")
    if not jobs.model.classes:
        return phrases, {name: name for name in phrases}
    names = {get_label_key(text): name for name, texts in phrases.items() for text in texts}
    values = {x: names[key] for x in jobs.classes or () if (key := get_label_key(x)) in names}
    if not values:
        raise _create_error(
            "No label of label_config is a class of the model. Name its classes in each Label's "
            "predicted_values, or serve an open-vocabulary model."
        )
    return list(values), values


def _create_regions(detections: dict[str, Any], control: _Control) -> list[dict[str, Any]]:
    width, height = detections["width"], detections["height"]
    shared = {"type": control.kind, "from_name": control.name, "to_name": control.image_name}
    shared |= {"original_width": width, "original_height": height}
    regions = []
    for number, row in enumerate(detections["detections"], 1):
        value: dict[str, Any] = {control.kind: [control.values[row["label"]]]}
        if control.kind == "brushlabels":
            value |= {
                "format": "rle",
                "rle": brush.encode_mask(Rle.from_coco(row["mask"]).decode()),
            }
        else:  # in per cent of the image's sides
            x1, y1, x2, y2 = row["box"]
            value |= {"x": 100 * x1 / width, "width": 100 * (x2 - x1) / width, "rotation": 0}
            value |= {"y": 100 * y1 / height, "height": 100 * (y2 - y1) / height}
        regions.append({"id": f"r{number}", **shared, "score": row["score"], "value": value})
    return regions

"""The ASGI application: the API, the page, the docs, health and metrics."""

from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, PlainTextResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from deixis.predict.model import Model
from deixis.predict.options import SegmenterLike
from deixis.server import schemas
from deixis.server.access import LABEL_STUDIO_PREFIX, AccessMiddleware
from deixis.server.api import create_task_router
from deixis.server.examples import create_examples
from deixis.server.label_studio import create_label_studio_router
from deixis.server.label_studio_client import LabelStudioClient
from deixis.server.limits import Limits
from deixis.server.monitoring import Metrics, MetricsMiddleware
from deixis.server.tasks import JobFactory
from deixis.server.uploads import UploadLimitMiddleware
from deixis.server.worker import Worker

_STATIC = Path(__file__).with_name("static")


def create_app(
    model: Model,
    token: str | None = None,
    limits: Limits | None = None,
    *,
    masks: bool = False,
    segmenter: SegmenterLike | None = None,
    label_studio: LabelStudioClient | None = None,
) -> FastAPI:
    """The model runs once before this returns. `masks` or `segmenter` makes masks the default."""
    limits, metrics = limits or Limits(), Metrics()
    tasks, worker = (
        JobFactory(model, limits, masks, segmenter),
        Worker(limits.queue, metrics.batches.observe),
    )
    metrics.waiting.set_function(lambda: worker.waiting)
    worker.thread.submit(tasks.warm_up).result()

    app = FastAPIOffline(  # FastAPI's own docs page loads from a CDN
        title="deixis",
        summary="Find things in images from words.",
        version=version("deixis"),
        redoc_url=None,
        static_url="/swagger",
        exception_handlers={
            RequestValidationError: _handle_invalid_form,
            400: _handle_unreadable_form,
        },
        generate_unique_id_function=lambda route: route.name,
    )
    # `AccessMiddleware` checks the token before a body is read. This only puts it in the docs.
    protected = APIRouter(dependencies=[Depends(HTTPBearer(auto_error=False))] if token else [])
    protected.include_router(create_task_router(tasks, worker), prefix="/v1")
    if label_studio:
        router = create_label_studio_router(label_studio, tasks, worker)
        protected.include_router(router, prefix=LABEL_STUDIO_PREFIX)
    examples = create_examples(model.name, needs_labels=not tasks.classes)

    @protected.get("/v1/model")
    async def about() -> schemas.ModelInfo:
        """The model, what it can do, and the server's limits."""
        return schemas.ModelInfo(
            name=Path(model.name).name,  # do not disclose local paths
            device=str(model.device),
            precision=model.precision,
            tasks=sorted(tasks.supported_tasks),
            classes=tasks.classes,
            size=model.size,
            threshold=model.threshold,
            limits=asdict(limits),
            examples=[
                schemas.Example(image=f"examples/{name}", about=x.about, prompts=x.prompts)
                for name, x in examples.items()
            ],
        )

    @protected.get("/metrics", response_class=PlainTextResponse)
    async def prometheus() -> Response:
        """Metrics in Prometheus' text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app.include_router(protected)

    @app.get("/health")
    async def health() -> schemas.Health:
        """Answers at once, however busy the model is."""
        return schemas.Health(waiting=worker.waiting)

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(_STATIC / "index.html")

    @app.get("/examples/{name}", include_in_schema=False)
    async def example(name: str) -> Response:
        if name not in examples:
            raise HTTPException(404)
        return Response(examples[name].content, media_type=examples[name].media_type)

    app.mount("/static", StaticFiles(directory=_STATIC))
    app.mount("/common", StaticFiles(packages=[("deixis.media", "web")]))
    app.add_middleware(AccessMiddleware, token=token)
    app.add_middleware(MetricsMiddleware, metrics=metrics)
    app.add_middleware(
        UploadLimitMiddleware, limits=limits
    )  # outermost, to drain the body after any rejection
    return app


async def _handle_invalid_form(_: Request, error: RequestValidationError) -> Response:
    """One sentence like every other error, and without pydantic's echo of the input."""
    messages = []
    for item in error.errors()[:5]:
        field = item["loc"][1:2] or ("the form",)
        message = "Send the file itself, not a path or a URL" if field == ("image",) else None
        messages.append(f"{field[0]!s:.40}: {message or item['msg']}.")
    return JSONResponse({"detail": " ".join(messages)}, 422)


async def _handle_unreadable_form(_: Request, error: HTTPException) -> Response:
    return JSONResponse({"detail": f"Cannot read the form: {error.detail}"}, 422)

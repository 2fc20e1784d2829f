"""The routes under /v1."""

import asyncio
import json
import logging
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, File, HTTPException, Request, Response
from starlette.concurrency import run_in_threadpool

from deixis.core.errors import DeixisError
from deixis.server import schemas
from deixis.server.tasks import JobFactory
from deixis.server.worker import Job, QueueFullError, Worker

_ERROR_DESCRIPTIONS = {
    408: "The upload stalled.",
    413: "Too many bytes or pixels.",
    422: "A field or the image cannot be used.",
    429: "The queue is full. Try again after Retry-After seconds.",
    503: "Too many uploads are in progress. Try again after Retry-After seconds.",
}
_JPEG = "image/jpeg"
_CLIENT_CLOSED_REQUEST = 499  # as nginx logs it; only the metrics see it


def create_task_router(tasks: JobFactory, worker: Worker) -> APIRouter:
    router = APIRouter(
        responses={
            code: {"model": schemas.ErrorResponse, "description": x}
            for code, x in _ERROR_DESCRIPTIONS.items()
        }
    )

    def create_route(
        task: str, schema: type[schemas.DetectionsResponse] = schemas.DetectionsResponse
    ) -> Any:
        # A task that the model lacks is not listed, but its route names models that can do it.
        listed = task in tasks.supported_tasks
        return router.post(f"/{task}", response_model=schema, include_in_schema=listed)

    async def create_response[Form: schemas.ImageForm](
        request: Request, prepare: Callable[[Form], Job], form: Form
    ) -> Response:
        result = await run_job(request, worker, prepare, form) | {
            "image": form.image.filename or None
        }
        return Response(json.dumps(result), media_type="application/json")

    @create_route("detect")
    async def detect(request: Request, form: Annotated[schemas.DetectForm, File()]) -> Response:
        """Find objects by their labels."""
        return await create_response(request, tasks.create_detect_job, form)

    @create_route("ground")
    async def ground(request: Request, form: Annotated[schemas.GroundForm, File()]) -> Response:
        """Match boxes to the phrases of a caption."""
        return await create_response(request, tasks.create_ground_job, form)

    @create_route("refer")
    async def refer(request: Request, form: Annotated[schemas.ReferForm, File()]) -> Response:
        """Find the one object that an expression means."""
        return await create_response(request, tasks.create_refer_job, form)

    @create_route("ask", schemas.AnswerResponse)
    async def ask(request: Request, form: Annotated[schemas.AskForm, File()]) -> Response:
        """Answer a question, with the boxes for its phrases."""
        return await create_response(request, tasks.create_ask_job, form)

    @router.post("/preview", response_class=Response, responses={200: {"content": {_JPEG: {}}}})
    async def preview(request: Request, form: Annotated[schemas.ImageForm, File()]) -> Response:
        """The EXIF-oriented image as a small JPEG, for formats that browsers do not show."""
        return Response(
            await run_job(request, worker, tasks.create_preview_job, form), media_type=_JPEG
        )

    return router


async def run_job[Form: schemas.ImageForm](
    request: Request, worker: Worker, prepare: Callable[[Form], Job], form: Form
) -> Any:
    try:
        return await _await_job(request, worker, await run_in_threadpool(prepare, form))
    except QueueFullError:
        raise HTTPException(429, "The server is busy.", {"Retry-After": "1"}) from None
    except DeixisError as error:
        # Its frames hold the upload and its pixels in a cycle, which would be freed late.
        error.__traceback__ = error.__cause__ = error.__context__ = None
        raise HTTPException(422, str(error).replace("the given bytes", "the image")) from None
    except HTTPException:
        raise
    except Exception:
        logging.getLogger("deixis").exception("A request failed.")
        raise HTTPException(500, "The server failed. Its log has the cause.") from None


async def _await_job(request: Request, worker: Worker, job: Job) -> Any:
    """The job's result. If its client disconnects first, the job leaves the queue."""
    worker.submit(job)
    result = asyncio.wrap_future(job.result)
    disconnect = asyncio.ensure_future(request.receive())  # after the body, only a disconnect comes
    try:
        await asyncio.wait([result, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not result.done():
            raise HTTPException(_CLIENT_CLOSED_REQUEST, "The client disconnected.")
        return result.result()
    finally:
        disconnect.cancel()
        result.cancel()
        worker.cancel_job(job)

"""`deixis detect`."""

from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

from deixis.checkpoints.catalogue import DEFAULT_CLOSED_SET, DEFAULT_OPEN_VOCABULARY
from deixis.cli import detect_options, options
from deixis.cli.output import ResultPrinter, check_image_path
from deixis.cli.terminal import (
    create_progress_bar,
    escape_text,
    get_exit_status,
    hide_progress_bar,
    print_error,
    stderr_console,
)
from deixis.cli.video import Show, process_video
from deixis.core.errors import ImageError
from deixis.predict.options import DEFAULT_OVERLAP

if TYPE_CHECKING:
    from deixis.predict.video import TrackedFrame


def detect(
    sources: detect_options.Sources,
    labels: detect_options.Labels = None,
    model: options.ModelName = None,
    threshold: detect_options.Threshold = None,
    size: options.Size = None,
    masks: options.Masks = None,
    segmenter: options.Segmenter = None,
    panoptic: Annotated[
        bool, typer.Option("--panoptic", help="Give segments that do not overlap.")
    ] = False,
    phrases: detect_options.Phrases = None,
    distractors: detect_options.Distractors = None,
    nms: detect_options.Nms = None,
    nms_per_label: detect_options.NmsPerLabel = False,
    drop_groups: detect_options.DropGroups = False,
    tile: detect_options.Tile = None,
    overlap: detect_options.Overlap = DEFAULT_OVERLAP,
    stride: detect_options.Stride = 1,
    track: detect_options.Track = True,
    precision: options.Precision = "auto",
    device: options.Device = "auto",
    compile: options.Compile = False,
    architecture: options.Architecture = None,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
    output: options.Drawings = None,
    show: Show = False,
) -> None:
    """Find objects in images and videos, with detr-r50, or llmdet-tiny if there are labels."""
    from deixis.media.image_writer import DrawingWriter
    from deixis.media.sources import find_images
    from deixis.media.video import Video, check_stride, is_live_source, is_video

    parsed_options = detect_options.parse_detect_options(
        labels,
        phrases,
        distractors,
        threshold,
        tile,
        size=size,
        masks=masks,
        segmenter=segmenter,
        panoptic=panoptic,
        nms=nms,
        nms_per_label=nms_per_label,
        drop_groups=drop_groups,
        overlap=overlap,
    )
    check_stride(stride)
    paths = find_images(sources, skip=output, or_videos=True)
    has_live_source = any(map(is_live_source, paths))
    if len(paths) == 1 and not has_live_source:  # report a wrong path before any download
        (Video if is_video(paths[0]) else check_image_path)(paths[0])
    gallery = DrawingWriter(output, paths) if output else None
    printer = ResultPrinter(as_json, as_csv, gallery)

    from deixis.predict.loading import load_detector

    name = model or (DEFAULT_OPEN_VOCABULARY if parsed_options.labels else DEFAULT_CLOSED_SET)
    loaded_model = load_detector(name, device, precision, architecture, compile=compile)
    pipeline = loaded_model.create_pipeline(parsed_options)
    done_count = error_count = 0
    with create_progress_bar(not has_live_source and (len(paths) > 1 or is_video(paths[0]))) as bar:
        task = bar.add_task(escape_text(name), total=len(paths))

        def advance_progress(error: ImageError | None = None) -> None:
            nonlocal done_count, error_count
            done_count, error_count = done_count + 1, error_count + bool(error)
            if error:
                print_error(error)
            bar.update(task, completed=done_count)

        def print_frame(frame: "TrackedFrame", fraction: float) -> None:
            with hide_progress_bar(bar):
                printer.print_frame(frame)
            bar.update(task, completed=done_count + fraction)

        for are_videos, group in groupby(paths, lambda x: is_live_source(x) or is_video(x)):
            if not are_videos:
                for detections in pipeline.detect_each(
                    map(printer.open_image, group), advance_progress
                ):
                    with hide_progress_bar(bar):
                        printer.print_result(detections)
                    advance_progress()
                continue
            for path in group:
                try:
                    process_video(
                        pipeline,
                        path,
                        stride=stride,
                        track=track,
                        output_path=gallery.targets[path] if gallery else None,
                        show=show,
                        on_frame=print_frame,
                    )
                except ImageError as error:
                    advance_progress(error)
                else:
                    advance_progress()
    if error_count:
        stderr_console.print(f"{error_count} of {len(paths)} files could not be read.")
        raise typer.Exit(get_exit_status(printer.result_count, error_count))

"""An output directory of drawn results. It never overwrites a source or another result."""

from collections.abc import Sequence
from os.path import commonpath
from pathlib import Path

from PIL import Image

from deixis.core.errors import DeixisError, translate_errors
from deixis.media.provenance import DRAWING_TAG, read_provenance_tag, save_tagged_image
from deixis.media.video import is_drawn_video, is_live_source, is_video


class DrawingWriter:
    def __init__(self, output_directory: Path, sources: Sequence[str]) -> None:
        """Targets mirror the paths of `sources` below their common directory."""
        self.targets = {source: output_directory for source in sources if is_live_source(source)}
        sources = [source for source in sources if source not in self.targets]
        paths = {source: Path(source).parent.resolve() / Path(source).name for source in sources}
        with translate_errors(DeixisError, f"Cannot write into {output_directory}", ValueError):
            root = Path(commonpath([path.parent for path in paths.values()] or [Path()]))
            output_directory.mkdir(parents=True, exist_ok=True)
        source_by_target: dict[str, Path] = {}
        for source, path in paths.items():
            target = output_directory / path.relative_to(root)
            suffixes = (".mp4",) if is_video(source) else (".jpg", ".jpeg")
            # 1.png becomes 1.png.jpg, distinct from 1.jpg on case-insensitive file systems too.
            while (
                target.suffix.lower() not in suffixes
                or source_by_target.setdefault(str(target).lower(), path) != path
            ):
                target = target.with_name(target.name + suffixes[0])
            if target.exists() and (target.resolve() == path.resolve() or not _is_drawing(target)):
                raise DeixisError(
                    f"{target} would be overwritten. Choose another output directory."
                )
            self.targets[source] = target

    def add(self, source: str, drawing: Image.Image) -> Path:
        target = self.targets[source]
        with translate_errors(DeixisError, f"Cannot write {target}"):
            save_tagged_image(drawing, target, DRAWING_TAG, quality=92, subsampling=0)
        return target


def _is_drawing(path: Path) -> bool:
    return is_drawn_video(path) if is_video(path) else read_provenance_tag(path) == DRAWING_TAG

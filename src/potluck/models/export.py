"""A model as one GGUF file, converted on the way from its source files, without the store."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from potluck.core.errors import BadModelError, DiskError, ModelNotFoundError
from potluck.core.units import format_size
from potluck.core.views import Progress, Report
from potluck.models import sources
from potluck.models.convert import Quantise, convert
from potluck.models.convert.adapter import AdaptedFiles
from potluck.models.files import Folder
from potluck.models.gguf.format import write_gguf
from potluck.models.gguf.header import TensorInfo
from potluck.models.hub.client import settings_from_environment
from potluck.models.inspection import ModelSource, inspect, select_variant
from potluck.models.manifest import Extent, Manifest, SourceRevision
from potluck.models.names import ModelName
from potluck.models.sources import SourceOpener


def export_gguf(name: ModelName, path: Path, quantise: Quantise, report: Report) -> Manifest:
    """Writes atomically. An adapter is merged into its base, and a GGUF model's parts joined."""
    with ExitStack() as stack:
        opener = SourceOpener(settings_from_environment(), stack)
        if not name.is_path:
            model = opener.open(name)
            variant = select_variant(name, model.files.sizes())
        elif sources.exists(name):
            found = sources.examine(name)
            model, variant = ModelSource(name, found.revision, Folder(found.folder)), found.variant
        else:
            raise ModelNotFoundError(f"There is no model at {name.source} here. Check the path.")
        base = None if variant.parts else opener.base_of(model.files)
        manifest = inspect(name, model.revision, variant, model.files, base)
        files = AdaptedFiles(model.files, base.files) if base else model.files
        done, total = 0, sum(tensor.nbytes for tensor in manifest.header.tensors)

        def read(extents: tuple[Extent, ...]) -> Iterator[bytes]:
            return (data for at in extents for data in files.stream(at.file, at.start, at.length))

        def chunks(tensor: TensorInfo) -> Iterator[bytes]:
            nonlocal done
            data = read(manifest.source_of(tensor.name))
            if conversion := manifest.conversions.get(tensor.name):
                factors = b"".join(read(manifest.factors_of(tensor.name)))
                data = convert(tensor, conversion, data, quantise, factors)
            for chunk in data:
                done += len(chunk)
                report(Progress("converting" if conversion else "copying", done, total))
                yield chunk
            if done == total:  # This is the last moment at which the file can be abandoned.
                for opened, source in zip((model, base), manifest.sources().values(), strict=False):
                    if opened and _has_changed(opened, source):
                        raise BadModelError(f"{opened.name} changed meanwhile. Export it again.")

        try:
            write_gguf(path, manifest.header, chunks)
        except DiskError as error:  # The error's own advice is about the store.
            cause = error.__cause__
            reason = cause.strerror if isinstance(cause, OSError) else "the disk is too full"
            raise DiskError(
                f"Can't write {format_size(total)} to {path}: {reason}. "
                "Check its folder and the free space, or choose another file."
            ) from error
    return manifest


def _has_changed(model: ModelSource, source: SourceRevision) -> bool:
    files = model.files
    return (
        isinstance(files, Folder)
        and sources.fingerprint(files.path, source.files) != model.revision
    )

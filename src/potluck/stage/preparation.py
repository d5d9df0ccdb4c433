"""Getting a stage's weights onto this node, and into the files that its process loads."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import msgspec

from potluck.cluster.reconcile import Assignment
from potluck.cluster.state import Deployment, ModelRef
from potluck.core.errors import CancelledError, PotluckError, UnavailableError
from potluck.core.memory import batch_rows, sequence_slots
from potluck.core.views import Progress, Report
from potluck.engine.stage import StageOptions
from potluck.models.architectures.layout import TABLE
from potluck.models.catalogue import DRAFT_CONTEXT
from potluck.models.library import Library, Manifest
from potluck.models.names import is_gguf
from potluck.models.shape import shape_of
from potluck.models.slicing import Slice, embedding_scale, slice_model, write_slice
from potluck.stage import protocol

log = logging.getLogger(__name__)


def prepare(
    assignment: Assignment, library: Library, folder: Path, threads: int, report: Report
) -> protocol.Setup:
    """Blocks. What it writes in `folder` can go once the stage has loaded."""
    deployment, plan = assignment.deployment, assignment.placement.plan
    stage = plan.stages[assignment.position]
    manifest = _manifest(library, deployment.model)
    shape = shape_of(manifest.header)
    options = StageOptions(
        device=stage.device,
        threads=threads,
        context=plan.context,
        kv_type=plan.kv_type,
        slots=sequence_slots(shape),
        head=assignment.position == len(plan.stages) - 1,
        whole=len(plan.stages) == 1,
        experts_in_ram=stage.experts_in_ram,
        prompt_gpu=stage.prompt_gpu,
        batch_rows=batch_rows(shape, plan.context),
    )
    path = _slice_file(library, manifest, stage.first, stage.end, folder / "stage.gguf", report)
    head = None
    if options.head:
        head = protocol.HeadSetup(
            assignment.placement.cost,
            can_trim=not shape.recurrent,
            speculate=deployment.options.speculate and not shape.recurrent,
            embedding_matrix=None if options.whole else _embedding_matrix(library, manifest),
            draft=None if shape.embeds else _draft(library, deployment, options, folder, report),
            embeds=shape.embeds,
        )
    activations = deployment.options.activations
    return protocol.Setup(
        assignment.placement.id, assignment.position, path, options, shape.width, activations, head
    )


def _manifest(library: Library, model: ModelRef) -> Manifest:
    # The same files may be at the same path here, as on a shared disk, and need no copy.
    if Path(model.name).is_absolute():
        with contextlib.suppress(PotluckError):
            library.resolve(model.name)
    return library.manifest(model.key)


def _draft(
    library: Library, deployment: Deployment, head: StageOptions, folder: Path, report: Report
) -> protocol.DraftSetup | None:
    if deployment.draft is None:
        return None
    try:
        manifest = _manifest(library, deployment.draft)
        layers = len(shape_of(manifest.header).layers)
        path = _slice_file(library, manifest, 0, layers, folder / "draft.gguf", report)
    except PotluckError as error:
        if deployment.options.draft or isinstance(error, CancelledError):
            raise
        log.warning("%s runs without its usual draft model: %s", deployment.model.name, error)
        return None
    options = msgspec.structs.replace(
        head,
        context=DRAFT_CONTEXT,
        kv_type="f16",
        slots=1,
        whole=True,
        experts_in_ram=False,
        prompt_gpu=None,
    )
    return protocol.DraftSetup(path, options)


def _embedding_matrix(library: Library, manifest: Manifest) -> protocol.EmbeddingMatrix:
    path, offset = library.locate(manifest, TABLE)
    tensor = manifest.tensor(TABLE)
    scale = embedding_scale(manifest.header)
    return protocol.EmbeddingMatrix(str(path), offset, tensor.type, tensor.dims[1], scale)


def _slice_file(
    library: Library, manifest: Manifest, first: int, end: int, path: Path, report: Report
) -> str:
    part = slice_model(manifest.header, first, end)
    # What goes into the file is verified as it is read, so only the rest is verified first.
    copied = {source.name for source in part.sources.values()}
    library.fetch(manifest, part.needs, report, verify=False)
    library.fetch(manifest, set(part.needs) - copied, report)
    if part.header == manifest.header:
        files = {str(library.locate(manifest, name)[0]) for name in part.needs}
        if len(files) == 1 and is_gguf(whole := files.pop()):
            return whole
    try:
        _write(library, manifest, part, path, report)
    except UnavailableError:  # A stored tensor was damaged.
        library.fetch(manifest, part.needs, report)
        _write(library, manifest, part, path, report)
    return str(path)


def _write(library: Library, manifest: Manifest, part: Slice, path: Path, report: Report) -> None:
    chunks_of = library.reader(manifest)
    total_bytes = sum(tensor.nbytes for tensor in part.header.tensors)
    done_bytes = 0

    def read(name: str) -> Iterator[bytes]:
        nonlocal done_bytes
        for chunk in chunks_of(name):
            done_bytes += len(chunk)
            # Writing the file is the first half of loading; reading it is the second.
            report(Progress("loading", done_bytes // 2, total_bytes))
            yield chunk

    write_slice(path, part, read)

"""Getting a stage's weights onto this node, and telling its process where they lie."""

import contextlib
import logging
from pathlib import Path

from msgspec.structs import replace

from potluck.cluster.reconcile import Assignment
from potluck.cluster.state import Deployment, ModelRef
from potluck.core.errors import CancelledError, PotluckError
from potluck.core.hardware import RAM
from potluck.core.memory import (
    DRAFT_CONTEXT,
    batch_rows,
    keeps_windows,
    later_bytes,
    rollback,
    sequence_slots,
)
from potluck.core.shape import EMBEDDING_MATRIX, TINY_TENSOR_BYTES, ModelFile
from potluck.core.views import Report
from potluck.engine.layout import layout_of, shape_of
from potluck.engine.skeleton import write_skeleton
from potluck.engine.stage import StageOptions
from potluck.models.library import Library, Manifest
from potluck.stage import protocol

log = logging.getLogger(__name__)


class Preparation:
    """Makes one stage's Setup. What it writes in `folder` can go once the stage has loaded.

    The stage checks each stored tensor as it loads it, so that it is read only once. With `verify`
    they are all checked here first, and the damaged ones are fetched again.
    """

    def __init__(self, library: Library, folder: Path, report: Report, *, verify: bool) -> None:
        self._library = library
        self._folder = folder
        self._report = report
        self._verify = verify

    def setup(self, assignment: Assignment, threads: int) -> protocol.Setup:
        """Blocks."""
        deployment, placement = assignment.deployment, assignment.placement
        plan = placement.plan
        stage = plan.stages[assignment.position]
        manifest = self._manifest(deployment.model)
        layout = layout_of(manifest.header)
        shape = layout.shape
        options = StageOptions(
            cut=layout.cut(stage.first, stage.end),
            device=stage.device,
            threads=threads,
            context=plan.context,
            kv_type=plan.kv_type,
            slots=sequence_slots(shape, plan.context),
            recurrent=shape.recurrent,
            batching=layout.batching,
            windowed=keeps_windows(shape, plan.context),
            private_cells=layout.private_cells,
            experts_in_ram=stage.experts_in_ram,
            prompt_gpu=stage.prompt_gpu,
            batch_rows=batch_rows(shape, plan.context),
        )
        file = self._file(manifest, stage.first, stage.end, "stage.gguf", tokenizes=options.head)
        head = None
        if options.head:
            head = protocol.HeadSetup(
                placement.cost,
                rollback=rollback(shape, plan.context),
                speculate=deployment.options.speculate and not shape.recurrent,
                embedding_matrix=self._embedding_matrix(manifest) if options.cut else None,
                draft=None if shape.embeds else self._draft(deployment, options),
                embeds=shape.embeds,
            )
        activations = deployment.options.activations
        budget = stage.memory | {RAM: stage.memory[RAM] - later_bytes(shape, head=options.head)}
        if shape.embeds:  # Its check can't see its weights, so they are taken as planned.
            budget[stage.device if stage.device in budget else RAM] -= shape.weight_bytes
        return protocol.Setup(
            placement.id, assignment.position, file, options, activations, head, budget
        )

    def _manifest(self, model: ModelRef) -> Manifest:
        # The same files may be at the same path here, as on a shared disk, and need no copy.
        if Path(model.name).is_absolute():
            with contextlib.suppress(PotluckError):
                self._library.resolve(model.name)
        return self._library.manifest(model.key)

    def _file(
        self, manifest: Manifest, first: int, end: int, name: str, *, tokenizes: bool
    ) -> ModelFile:
        layout, library = layout_of(manifest.header), self._library
        needed, loaded = layout.needed_by(first, end), layout.loaded_by(first, end)
        library.fetch(manifest, needed, self._report, verify=self._verify)
        checked = {t.name for t in manifest.tensors(loaded) if t.nbytes > TINY_TENSOR_BYTES}
        library.fetch(manifest, set(needed) - checked, self._report)
        locations, path = library.locate(manifest, loaded), self._folder / name
        write_skeleton(path, manifest.header, locations, tokenizes=tokenizes)
        return ModelFile(str(path), locations)

    def _embedding_matrix(self, manifest: Manifest) -> protocol.EmbeddingMatrix:
        at = self._library.locate(manifest, [EMBEDDING_MATRIX])[EMBEDDING_MATRIX]
        tensor = manifest.tensor(EMBEDDING_MATRIX)
        return protocol.EmbeddingMatrix(at.path, at.offset, tensor.type, *tensor.dims)

    def _draft(self, deployment: Deployment, head: StageOptions) -> protocol.DraftSetup | None:
        if deployment.draft is None:
            return None
        try:
            manifest = self._manifest(deployment.draft)
            layers = len(shape_of(manifest.header).layers)
            file = self._file(manifest, 0, layers, "draft.gguf", tokenizes=False)
        except PotluckError as error:
            if deployment.options.draft or isinstance(error, CancelledError):
                raise
            log.warning("%s runs without its usual draft model: %s", deployment.model.name, error)
            return None
        options = replace(
            head,
            cut=None,
            context=DRAFT_CONTEXT,
            kv_type="f16",
            slots=1,
            windowed=False,
            experts_in_ram=False,
            prompt_gpu=None,
        )
        return protocol.DraftSetup(file, options)

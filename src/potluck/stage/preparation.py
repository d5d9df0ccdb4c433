"""Getting a stage's weights onto this node, and telling its process where they lie."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from potluck.cluster.reconcile import Assignment
from potluck.cluster.state import ModelRef
from potluck.core import memory
from potluck.core.errors import CancelledError, PotluckError
from potluck.core.hardware import RAM
from potluck.core.shape import EMBEDDING_MATRIX, TINY_TENSOR_BYTES, EmbeddingMatrix, ModelFile
from potluck.core.views import Report
from potluck.engine.layout import ModelLayout, layout_of
from potluck.engine.projector_size import projector_size
from potluck.engine.skeleton import write_skeleton
from potluck.engine.stage import StageOptions
from potluck.models.library import Library, Manifest
from potluck.stage import protocol

log = logging.getLogger(__name__)


class _Part(NamedTuple):
    """The stage's layers, or the draft model."""

    manifest: Manifest
    options: StageOptions
    skeleton: Path
    tokenizes: bool


def _options_for(layout: ModelLayout, device: str, threads: int, context: int) -> StageOptions:
    """For the whole model, with the slots that one text needs."""
    return StageOptions(
        device=device,
        threads=threads,
        context=context,
        slots=memory.draft_slots(layout.shape),
        recurrent=layout.shape.recurrent,
        batching=layout.batching,
        private_cells=layout.private_cells,
    )


class Preparation:
    """Makes one stage's two first messages. What it writes in `folder` can go once that has loaded.

    `check` needs only headers, so a stage that was underestimated says so before the download.
    Every method blocks.
    """

    def __init__(
        self, assignment: Assignment, threads: int, library: Library, folder: Path, report: Report
    ) -> None:
        self._assignment = assignment
        self._library = library
        self._report = report
        plan = assignment.placement.plan
        self._stage = stage = plan.stages[assignment.position]
        manifest = self._manifest(assignment.deployment.model)
        layout = layout_of(manifest.header)
        self._shape = shape = memory.for_batches(layout.shape, plan.batch_rows)
        options = replace(
            _options_for(layout, stage.device, threads, plan.context),
            cut=layout.cut(stage.first, stage.end),
            kv_type=plan.kv_type,
            slots=memory.sequence_slots(shape, plan.context),
            windowed=memory.keeps_windows(shape, plan.context),
            experts_in_ram=stage.layers_with_experts_in_ram,
            batch_rows=memory.batch_rows(shape, plan.context),
            prompt_gpu=stage.prompt_gpu,
        )
        self._model = _Part(manifest, options, folder / "stage.gguf", tokenizes=options.head)
        self._kept_bytes = 0 if options.head else memory.kept_output_bytes(shape, plan.context)
        self._draft: _Part | None = None
        self._unchecked_host_bytes = 0
        self._unchecked_bytes = shape.weight_bytes if shape.embeds else 0
        self._projector = manifest.projector if options.head else None
        self._projector_file = folder / "projector.gguf"
        if assignment.spec.draft and assignment.deployment.draft and not shape.embeds:
            with self._optional_draft():
                self._add_drafter(
                    self._manifest(assignment.deployment.draft), folder / "draft.gguf"
                )

    def _add_drafter(self, manifest: Manifest, skeleton: Path) -> None:
        layout, own = layout_of(manifest.header), self._model.options
        is_own = manifest.key == self._model.manifest.key and bool(self._shape.mtp)
        shape = memory.own_drafter(self._shape) if is_own else layout.shape
        self._model = self._model._replace(options=replace(own, mtp=is_own, reader=shape.reader))
        if own.head and shape.reader:
            self._unchecked_bytes = memory.draft_bytes(shape, self._shape)
            self._unchecked_host_bytes = memory.draft_host_bytes(shape, self._shape)
        if own.head and not is_own:
            device = self._stage.draft_device or own.device
            options = _options_for(layout, device, own.threads, memory.DRAFT_CONTEXT)
            through_text = not (shape.reader or shape.has_vocabulary_of(self._shape))
            self._draft = _Part(manifest, options, skeleton, tokenizes=through_text)

    def check(self) -> protocol.SizeCheck:
        stage, shape, models = self._stage, self._shape, []
        for part in filter(None, (self._model, self._draft)):
            write_skeleton(part.skeleton, part.manifest.header, {}, tokenizes=part.tokenizes)
            if part is self._model or not self._model.options.reader:
                plain = replace(part.options, mtp=False, reader=None)
                models.append((ModelFile(str(part.skeleton), {}), plain))
        budget = dict(stage.memory)
        budget[RAM] -= memory.later_bytes(shape, head=self._model.options.head) + self._kept_bytes
        # What the check can't see is taken as planned.
        budget[RAM] -= self._unchecked_host_bytes
        projector_bytes = projector_size(self._projector.header) if self._projector else 0
        pool = stage.device if stage.device in budget else RAM
        budget[pool] -= self._unchecked_bytes + projector_bytes
        return protocol.SizeCheck(tuple(models), shape.embeds, budget)

    def setup(self, saving: protocol.Saving, *, verify: bool) -> protocol.Setup:
        """The stage checks each stored tensor as it loads it, so that it is read only once. With
        `verify` they are all checked here first, and the damaged ones are fetched again."""
        deployment, placement, position = self._assignment
        manifest, options, shape = self._model.manifest, self._model.options, self._shape
        file, head, draft, matrix = self._fetch(self._model, verify), None, None, None
        if self._draft:
            with self._optional_draft():
                small, named = self._fetch(self._draft, verify), bool(deployment.options.draft)
                draft = protocol.DraftSetup(
                    small, self._draft.options, self._draft.tokenizes, named
                )
        if options.head and options.cut:
            at = self._library.locate(manifest, [EMBEDDING_MATRIX])[EMBEDDING_MATRIX]
            tensor = manifest.tensor(EMBEDDING_MATRIX)
            matrix = EmbeddingMatrix(at, tensor.type, *tensor.dims)
        if options.head:
            speculate = deployment.options.speculate and shape.speculates
            back = memory.rollback(shape, options.context)
            facts = shape.embeds, shape.trained_context, self._write_projector()
            head = protocol.HeadSetup(placement.cost, back, speculate, matrix, draft, *facts)
        # The Rebind that follows names the placement.
        caches = self._kept_bytes, None if shape.embeds else saving
        activations = deployment.options.activations
        return protocol.Setup("", position, file, options, activations, head, *caches)

    def _write_projector(self) -> str | None:
        """libmtmd reads only a whole file."""
        if not (manifest := self._projector):
            return None
        names = [tensor.name for tensor in manifest.header.tensors]
        try:
            self._library.fetch(manifest, names, self._report, verify=True)
            at = self._library.locate(manifest, names)
            write_skeleton(self._projector_file, manifest.header, at, tokenizes=False, whole=True)
        except CancelledError:
            raise
        except PotluckError as error:
            log.warning("%s runs without pictures: %s", self._model.manifest.name, error)
            return None
        return str(self._projector_file)

    def _manifest(self, model: ModelRef) -> Manifest:
        return self._library.manifest(model.key, model.name)

    def _fetch(self, part: _Part, verify: bool) -> ModelFile:
        manifest, options, path, tokenizes = part
        layout, library, cut = layout_of(manifest.header), self._library, options.cut
        layers = (cut.first, cut.end) if cut else (0, len(layout.shape.layers))
        lent = options.head and options.reader and options.reader.borrows
        extra = (layout.mtp_weights if options.mtp else ()) + ((EMBEDDING_MATRIX,) if lent else ())
        needed = tuple(dict.fromkeys(layout.needed_by(*layers) + extra))
        loaded = tuple(dict.fromkeys(layout.loaded_by(*layers) + extra))
        library.fetch(manifest, needed, self._report, verify=verify)
        checked = {t.name for t in manifest.tensors(loaded) if t.nbytes > TINY_TENSOR_BYTES}
        library.fetch(manifest, set(needed) - checked, self._report)
        locations = library.locate(manifest, loaded)
        if len(checked) < len(loaded):  # The tiny ones go into a skeleton that no check is reading.
            path = path.with_suffix(".filled")
            write_skeleton(path, manifest.header, locations, tokenizes=tokenizes)
        return ModelFile(str(path), locations)

    @contextlib.contextmanager
    def _optional_draft(self) -> Iterator[None]:
        deployment = self._assignment.deployment
        try:
            yield
        except PotluckError as error:
            if deployment.options.draft or isinstance(error, CancelledError):
                raise
            log.warning("%s runs without its usual draft model: %s", deployment.model.name, error)

"""The keywords that the client's methods take, and the request bodies that they become.

The TypedDicts repeat options that `core` declares, since type checkers can't read those. A test
holds the two equal.
"""

import base64
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

import msgspec

from potluck.core import pictures
from potluck.core.errors import InvalidRequestError
from potluck.core.evolution import Algorithm, EvolveSpec, read_evolve_settings
from potluck.core.jobs import JobSpec, is_unopened_checkpoint
from potluck.core.plan import Activations
from potluck.core.requests import Message
from potluck.core.shape import KvType
from potluck.core.train_settings import DATA_SET, flag_of, read_settings, several
from potluck.jobs.task import read_task
from potluck.train.saved_settings import load_settings

# On resuming, either one of a pair replaces both of the earlier run's.
_ALTERNATIVES = (("steps", "epochs"), ("round_steps", "round_time"))

ModelName = str | os.PathLike[str]
Picture = bytes | str | os.PathLike[str]  # A file's bytes, or its path.
Messages = str | Sequence[Message | Mapping[str, Any]]


class PlanOptions(TypedDict, total=False):
    """The flags of `potluck plan`. None is the same as leaving one out."""

    split: str | Sequence[str] | None
    replicas: int | None
    context: int | Literal["auto"] | None
    kv_cache: KvType | None
    prompt_tokens: int | None
    draft: ModelName | None


class LoadOptions(PlanOptions, total=False):
    """The flags of `potluck load`."""

    speculate: bool | None
    activations: Activations | None


class ChatOptions(TypedDict, total=False):
    """Fields of /v1/chat/completions, with the same meanings and defaults, and two more.

    Each of `images` goes where a message has its `pictures.mark`, or else at the start of the last
    user message. `truncate` drops the oldest turns of a chat that is too long.
    """

    max_tokens: int | None
    temperature: float | None
    default_temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repeat_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    response_format: Mapping[str, Any] | None
    reasoning_effort: str | None
    ignore_eos: bool | None
    cache_prompt: bool | None
    trace: bool | None
    images: Sequence[Picture] | None
    truncate: bool | None


class EvolveOptions(TypedDict, total=False):
    """None leaves a setting to the task's `SETTINGS`, or to its default."""

    generations: int | None
    population: int | None
    seed: int | None
    method: Algorithm | None
    sigma: float | None
    lr: float | None
    weight_decay: float | None
    parents: int | None
    target: float | None
    timeout: float | None
    checkpoint_every: float | None
    nodes: str | Sequence[str] | None


def absolute_name(model: ModelName) -> str:
    """The node has its own working folder, so a path must be absolute before it is sent.

    A job's checkpoint is given a model's files here, since a node never imports torch.
    """
    if not isinstance(model, str):
        return _opened(Path(model).expanduser())
    if re.match(r"https?://|(hf|huggingface)\.co/", model):
        return model
    base, colon, quant = model.rpartition(":")
    for text, suffix in ((model, ""), (base, colon + quant)):
        try:
            path = Path(text).expanduser()
            is_file = path.suffix == ".gguf" and len(path.parts) > 1  # Or it may be a short name.
            if text and (path.exists() or text.startswith((".", "~")) or is_file):
                return f"{_opened(path)}{suffix}"
        except (OSError, RuntimeError, ValueError):
            pass
    return model


def _opened(path: Path) -> str:
    name = _absolute(path)
    if is_unopened_checkpoint([file.name for file in path.glob("*.json")]):
        # Imported here, so that other commands start quickly.
        from potluck.engine.installation import has_extra, without_extra

        if not has_extra():
            raise without_extra(f"{name} is a checkpoint, and this machine")
        from potluck.train.leader.opening import open_checkpoint

        open_checkpoint(Path(os.path.realpath(name)))
    return name


def _absolute(path: Path) -> str:
    """A link keeps its name. Only `..` needs the disk, since it may lead out of a link."""
    return str(path.resolve() if ".." in path.parts else path.absolute())


def load_body(model: ModelName, options: PlanOptions, kind: type[PlanOptions]) -> dict[str, Any]:
    body = _body(model, options, kind)
    if isinstance(split := body.get("split"), str):
        body["split"] = [name.strip() for name in split.split(",") if name.strip()]
    if body.get("draft", "none") != "none":
        body["draft"] = absolute_name(body["draft"])
    return body


def chat_body(
    model: ModelName, messages: Messages, system: str | None, options: ChatOptions
) -> dict[str, Any]:
    start = [Message("system", system)] if system else []
    given = [Message("user", messages)] if isinstance(messages, str) else messages
    body = _body(model, options, ChatOptions)
    sent = [_message(m) if isinstance(m, Message) else m for m in (*start, *given)]
    if images := body.pop("images", None):
        several = [images] if isinstance(images, bytes | str | os.PathLike) else images
        sent = _with_pictures(sent, read_pictures(several))
    if body.pop("truncate", False):
        body["truncation"] = "auto"
    return body | {"messages": sent, "stream": True, "stream_options": {"include_usage": True}}


def read_pictures(images: Sequence[Picture]) -> list[bytes]:
    if len(images) > pictures.MAX_PICTURES:
        raise InvalidRequestError(
            f"A request may have {pictures.MAX_PICTURES} pictures. Send fewer."
        )
    return [read_picture(image) for image in images]


def read_picture(image: Picture) -> bytes:
    """The file's bytes, once they are known to be a picture within the limits."""
    if isinstance(image, bytes):
        pictures.check(image)
        return image
    try:
        with Path(image).expanduser().open("rb") as file:
            return read_picture(file.read(pictures.MAX_BYTES + 1))
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{image}: {error}") from None
    except (OSError, RuntimeError, ValueError) as error:
        why = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise InvalidRequestError(f"Can't read {image}: {why}. Check the name.") from None


def _with_pictures(
    messages: Sequence[Mapping[str, Any]], files: Sequence[bytes]
) -> list[Mapping[str, Any]]:
    parts = {pictures.digest(file): _picture_part(file) for file in files}
    unplaced, result = dict(parts), list(messages)
    for index, message in enumerate(messages):
        content = message.get("content")
        if isinstance(content, str) and pictures.MARK.search(content):
            placed = []
            # Splitting gives text and digests by turns.
            for position, piece in enumerate(pictures.MARK.split(content)):
                if position % 2 == 0:
                    placed += _text_parts(piece)
                elif piece in parts:
                    placed.append(parts[piece])
                    unplaced.pop(piece, None)
            result[index] = {**message, "content": placed}
    if unplaced:
        asked = [index for index, message in enumerate(result) if message.get("role") == "user"]
        if not asked:
            raise InvalidRequestError("`images` go with a user's message. Add one.")
        content = result[asked[-1]].get("content") or ""
        rest = _text_parts(content) if isinstance(content, str) else content
        result[asked[-1]] = {**result[asked[-1]], "content": [*unplaced.values(), *rest]}
    return result


def _text_parts(text: str) -> list[dict[str, Any]]:
    return [{"type": "text", "text": text}] if text else []


def _picture_part(file: bytes) -> dict[str, Any]:
    kind = {b"\x89P": "png", b"RI": "webp"}.get(file[:2], "jpeg")  # It has passed `check`.
    url = f"data:image/{kind};base64,{base64.b64encode(file).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _body(model: ModelName, options: Mapping[str, object], kind: type) -> dict[str, Any]:
    # The node ignores a chat's unknown fields, which would hide a misspelling.
    known = kind.__annotations__
    if unknown := sorted(options.keys() - known.keys()):
        raise TypeError(f"There is no option {unknown[0]!r}. The options are {', '.join(known)}.")
    return {"model": absolute_name(model)} | {k: v for k, v in options.items() if v is not None}


def _message(message: Message) -> dict[str, object]:
    extras = {
        "reasoning_content": message.reasoning,
        "tool_calls": [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in message.tool_calls
        ],
        "tool_call_id": message.tool_call_id,
        "name": message.name,
    }
    given = {key: value for key, value in extras.items() if value}
    return {"role": message.role, "content": message.content, **given}


def evolve_spec(
    task: str | os.PathLike[str],
    out: str | os.PathLike[str],
    options: Mapping[str, Any],
    *,
    resume: bool,
    overwrite: bool,
) -> JobSpec:
    """What can be refused without running the task is refused here, before `out` is touched."""
    if unknown := options.keys() - EvolveOptions.__annotations__.keys():
        raise TypeError(f"evolve() has no option {min(unknown)!r}.")
    given = {name: value for name, value in options.items() if value is not None}
    read_evolve_settings(given)
    path = Path(task).expanduser().absolute()
    read_task(path)
    return JobSpec(
        kind="evolve",
        name=path.name,
        out=str(Path(out).expanduser().absolute()),
        settings=msgspec.to_builtins(EvolveSpec(str(path), given)),
        runs_code=True,
        resume=resume,
        overwrite=overwrite,
    )


def _data_source(given: str | os.PathLike[str]) -> str:
    """org/repo is a data set on the hub, unless it is here or is named like a file."""
    path = Path(given).expanduser()
    is_file = os.path.lexists(path) or re.search(
        r"(?i)\.(jsonl?|[ct]sv|txt|xlsx|parquet|gz)$", path.name
    )
    if isinstance(given, str) and DATA_SET.fullmatch(given) and (":" in given or not is_file):
        return given
    return str(path.absolute())


def training_spec(
    out: str | os.PathLike[str], given: Mapping[str, Any], *, resume: bool, overwrite: bool
) -> JobSpec:
    """Puts `given` over the saved settings of a job that resumes. None leaves a setting out."""
    folder = Path(out).expanduser().absolute()
    chosen = {name: value for name, value in given.items() if value is not None}
    for name in chosen.keys() & {"model", "tokenizer", "chat_template"}:
        chosen[name] = absolute_name(chosen[name])
        if Path(chosen[name]).is_absolute():  # A job goes on with these files if a link changes.
            chosen[name] = os.path.realpath(chosen[name])
    for name in chosen.keys() & {"data", "validation_data"}:
        one = isinstance(chosen[name], str | os.PathLike)
        sources = [_data_source(each) for each in ([chosen[name]] if one else chosen[name])]
        chosen[name] = sources[0] if name == "data" and len(sources) == 1 else sources
    if isinstance(columns := chosen.get("columns"), Mapping):
        chosen["columns"] = [f"{meaning}={field}" for meaning, field in columns.items()]
    elif isinstance(columns, str):
        chosen["columns"] = [columns]
    if isinstance(targets := chosen.get("lora_targets"), str):
        chosen["lora_targets"] = targets.replace(",", " ").split()
    earlier = load_settings(folder) if resume else {}
    for pair in _ALTERNATIVES:
        if chosen.keys() & pair:
            earlier |= dict.fromkeys(pair)
    if "model" not in earlier | chosen:
        raise InvalidRequestError(
            f"{folder} holds no training job to resume. Check --out, or name a model and --data."
            if resume
            else "Name a model to train, such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    settings = read_settings(earlier | chosen)
    if settings.is_task:
        read_task(Path(settings.model))
    for name in ("data", "validation_data"):
        for source in several(getattr(settings, name)):
            if Path(source).is_absolute() and not os.path.lexists(source):
                raise InvalidRequestError(f"There is no file {source}. Check {flag_of(name)}.")
    template = settings.chat_template
    if template and not (os.path.lexists(template) or "/" in template):
        raise InvalidRequestError(f"There is no file {template}. Check --chat-template.")
    return JobSpec(
        kind="train",
        name=settings.model,
        out=str(folder),
        settings=msgspec.to_builtins(settings),
        runs_code=settings.is_task,
        resume=resume,
        overwrite=overwrite,
    )

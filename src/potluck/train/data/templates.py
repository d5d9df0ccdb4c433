"""The chat template that --chat-template names: a file, or another model's."""

from contextlib import ExitStack
from pathlib import Path

from potluck.chat.template import ChatTemplate
from potluck.core.errors import BadModelError, InvalidRequestError
from potluck.models.convert.tokenizer import read_tokenizer_config
from potluck.models.files import Folder
from potluck.models.gguf.format import read_header
from potluck.models.hub.client import settings_from_environment
from potluck.models.names import is_gguf, parse_name
from potluck.models.sources import SourceOpener

TEMPLATE_FILE = "chat_template.jinja"


def read_template(source: str) -> str:
    path = Path(source)
    template: str | None
    if not (path.is_absolute() and path.is_file()):
        with ExitStack() as stack:
            files = SourceOpener(settings_from_environment(), stack).open(parse_name(source)).files
            template = read_tokenizer_config(files).templates.get("default")
    elif is_gguf(source):
        template = read_header(Folder(path.parent), path.name)[0].chat_format()[0]
    elif path.name in ("tokenizer_config.json", "chat_template.json"):
        return read_template(str(path.parent))
    else:
        try:
            template = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InvalidRequestError(f"Can't read {path} as UTF-8 text: {error}.") from error
    if not template or "messages" not in template:
        raise InvalidRequestError(
            f"{source} has no chat template. Give --chat-template a Jinja file that renders "
            "`messages`, or a model that has one."
        )
    try:
        ChatTemplate(template, "", "")
    except BadModelError as error:
        raise InvalidRequestError(
            f"The chat template of {source} isn't valid Jinja: {error.__cause__}. Correct it, or "
            "give --chat-template another."
        ) from None
    return template

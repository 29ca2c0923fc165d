"""User-facing messages, stored as a template and its values so that they can be translated."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from xpca._lib.validation import validate_choice

type Language = Literal["en", "zh"]
LANGUAGES = get_args(Language.__value__)


@dataclass(frozen=True)
class Message:
    """An English `str.format` template and its values, which may be messages themselves."""

    template: str
    values: tuple[Any, ...] = ()

    def __str__(self) -> str:
        return self.translate("en")

    def translate(self, language: Language) -> str:
        """Format the message in `language`, or in English if it has no translation."""
        template = self.template
        if language == "zh":
            from xpca._lib.i18n_zh import CHINESE

            template = CHINESE.get(template, template)
        values = [
            value.translate(language) if isinstance(value, Message) else value
            for value in self.values
        ]
        return template.format(*values)


def make_message(template: str, *values: Any) -> Message:
    """Create a message. `template` must be a string literal, so that tests can find it."""
    return Message(template, values)


@dataclass(frozen=True)
class Translator:
    """A callable that takes the arguments of `make_message` and returns the translated text."""

    language: Language
    # Applied to each text. A command uses it to replace Python arguments by its flags.
    postprocess: Callable[[str], str] = str

    def __post_init__(self) -> None:
        validate_choice("lang", self.language, LANGUAGES)

    def __call__(self, template: str, *values: Any) -> str:
        return self.postprocess(Message(template, values).translate(self.language))

    def format_all(self, messages: Iterable[Message]) -> list[str]:
        return [self.postprocess(message.translate(self.language)) for message in messages]

    def get_component_names(self, count: int) -> list[str]:
        """Return the names of the first `count` components: PC1, PC2, ... in English."""
        return [make_message("PC{}", index + 1).translate(self.language) for index in range(count)]

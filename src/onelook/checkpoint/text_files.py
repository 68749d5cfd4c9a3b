"""Which tokenizer and chat template answer, when the base and its adapters may each have their own."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onelook.checkpoint.chat_template import TemplateFile, read_template
from onelook.checkpoint.config import Config
from onelook.checkpoint.vocabulary import Vocabulary, read_end_of_document_ids, read_vocabulary
from onelook.protocol.errors import CheckpointError


@dataclass(frozen=True)
class TextFiles:
    vocabulary: Vocabulary
    template: TemplateFile | None
    adapter_templates: tuple[TemplateFile, ...]
    """Those of the adapters' own chat templates that are not just copies of the base's."""
    end_of_document_ids: frozenset[int]


def read_text_files(adapters: Sequence[Path], shared: Sequence[Path], config: Config) -> TextFiles:
    """Each of the `adapters` looks in its own folder first, and then in the `shared` ones, the base's last."""
    searches = [[folder, *shared] for folder in adapters] or [list(shared)]
    vocabulary, *others = (read_vocabulary(folders, config) for folders in searches)
    for other in others:
        if stages := vocabulary.differences(other):
            raise CheckpointError(
                f"the tokenizers of {adapters[0]} and {adapters[1]} differ in their {', '.join(sorted(stages))}, and "
                f"one engine has one tokenizer: keep one in {shared[0]} for both, or load each adapter by itself"
            )
    templates = {folder: read_template(folder) for folder in (*adapters, *shared)}
    in_use = [next(filter(None, map(templates.get, folders)), None) for folders in searches]
    of_base = templates[shared[-1]]
    own = tuple(found for found in in_use if found and not (of_base and found.text == of_base.text))
    return TextFiles(vocabulary, own[0] if own else of_base, own, read_end_of_document_ids(shared[-1], config))

"""A decoder's second kind of call: one token, after a prompt that is in its cache."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sparsec.errors import InputError, ModelError
from sparsec.runtime.conversation import Conversation
from sparsec.runtime.module import Module


class NextToken:
    """Its feeds can be run any number of times, since each call writes the same place of the cache."""

    def __init__(self, module: Module, prompt: np.ndarray) -> None:
        self._conversation, self._token = Conversation(module), prompt[-1:]
        self._conversation.read(prompt)
        self._conversation.read(self._token)
        self._conversation.rewind(len(prompt))
        self.context = len(prompt)
        self.feeds = self._conversation._feed(self._token)

    @staticmethod
    def after(module: Module, feeds: Mapping[str, Any]) -> "NextToken | None":
        """The first sequence of these inputs. None unless the module is a decoder that has room for one more."""
        try:
            tokens = feeds[module.get_inputs()[module._decoder().tokens].name]
            return NextToken(module, np.asarray(tokens)[:1].ravel())
        except (ModelError, InputError):
            return None

    def plain_feeds(self) -> dict[str, Any]:
        """With a copy of the cache, as any runtime takes it."""
        return self._conversation._feed(self._token, lend=False)

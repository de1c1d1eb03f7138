"""What lies between text and a Generator's tokens: templates, detokenising, stop strings, tools and grammars."""

from fusewright.hub.text.events import choices_of
from fusewright.hub.text.requests import (
    ChatRequest,
    CompletionRequest,
    Message,
    NamedTool,
    Sampling,
    Tool,
    TranscriptionRequest,
)

__all__ = [
    "ChatRequest",
    "CompletionRequest",
    "Message",
    "NamedTool",
    "Sampling",
    "Tool",
    "TranscriptionRequest",
    "choices_of",
]

"""Tells a pretrained model's task from its files."""

from fusewright.hub.extras import require
from fusewright.hub.pretrained import Pretrained
from fusewright.support.errors import FusewrightError

# The first of transformers' tables that lists an architecture gives its task.
_TABLES = {
    "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES": "speech-to-text",
    "MODEL_FOR_CTC_MAPPING_NAMES": "speech-to-text",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES": "seq2seq",
    "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES": "text-generation",
    "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES": "text-classification",
    "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES": "token-classification",
    "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES": "image-classification",
    "MODEL_FOR_MASKED_LM_MAPPING_NAMES": "embedding",
    "MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES": "embedding",
    "MODEL_MAPPING_NAMES": "embedding",
}
_SENTENCE_MODELS = {"SentenceTransformer": "embedding", "CrossEncoder": "reranking"}


def infer_kind(source: Pretrained) -> str:
    if (family := _sentence_family(source)) is not None:
        if family not in _SENTENCE_MODELS:
            raise FusewrightError(f"{source.location} is a {family}, for which Fusewright has no task")
        return _SENTENCE_MODELS[family]
    config = source.config
    architectures = config.architectures or []
    kind = next(filter(None, map(_kind_of, architectures)), None)
    if kind is None:
        named = ", ".join(architectures) or "no architecture"
        raise FusewrightError(f"cannot tell the task of {source.location}, whose config names {named}; give --task")
    # A classifier with one label can only score, and those on the hub score a query and a passage.
    return "reranking" if kind == "text-classification" and config.num_labels == 1 else kind


def _sentence_family(source: Pretrained) -> str | None:
    """The class of sentence-transformers that saved the model, if one did."""
    if source.read_json("modules.json", list) is None:
        return None
    config = source.read_json("config_sentence_transformers.json") or {}
    return str(config.get("model_type", "SentenceTransformer"))


def _kind_of(architecture: str) -> str | None:
    tables = require("transformers.models.auto.modeling_auto")
    for table, kind in _TABLES.items():
        for names in getattr(tables, table).values():
            if architecture in ((names,) if isinstance(names, str) else names):
                # The last table has the bare models for sound and pictures too.
                is_for_text = getattr(require("transformers"), architecture).main_input_name == "input_ids"
                return kind if is_for_text or kind != "embedding" else None
    return None

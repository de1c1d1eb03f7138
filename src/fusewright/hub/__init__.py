"""From a model's name or object to a task.

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    optimize(model)

The name here is the public interface. Every module is internal.
"""

from fusewright.hub.in_place.optimize import optimize

__all__ = ["optimize"]

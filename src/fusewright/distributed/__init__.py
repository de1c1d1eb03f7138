"""Context parallelism: one long sequence, split over the ranks of a process group."""

from fusewright.distributed.attention import ring_attention
from fusewright.distributed.context import context_parallel
from fusewright.distributed.sharding import shard_sequence, unshard_sequence

__all__ = ["context_parallel", "ring_attention", "shard_sequence", "unshard_sequence"]

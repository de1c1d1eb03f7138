"""Imported once by the process that ranks are forked from, so that none of them pays for imports or a first compile."""

import os

# Neither a device nor a thread pool survives a fork.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import torch
import torch.distributed.fsdp
import torch.distributed.tensor.parallel
import transformers.models.llama.modeling_llama  # noqa: F401

import fusewright.distributed  # noqa: F401

torch.set_num_threads(1)
# Without gradients: a CUDA build of PyTorch refuses autograd in the child of a process that has run it.
torch.compile(lambda x: (x @ x).sin(), backend="fusewright")(torch.ones(2, 2))

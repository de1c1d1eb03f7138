import torch


def at_thread_counts(call, counts=(1, 3)):
    """What `call` gives on each number of threads."""
    before, results = torch.get_num_threads(), []
    try:
        for count in counts:
            torch.set_num_threads(count)
            results.append(call())
    finally:
        torch.set_num_threads(before)
    return results

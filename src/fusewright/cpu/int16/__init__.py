"""Float32 products in 16-bit integers, which `torch.set_float32_matmul_precision("high")` allows.

One block of the depth is a *group*. Each row of A and each column of B has a scale for each group, and its terms are
rounded to int16 *codes*. A kernel rounds both as it goes, so memory holds the same floats at any precision. Only a
frozen weight has its codes stored too (`frozen.py`).

    round MC rows of A, once for all of a thread's tasks                                  rounding.py, lhs_codes.py
    for each group of a task:
        round B's micro-panel, unless it is frozen                                        rhs_codes.py
        for each MR of the rows:
            sum the codes' products in int32, two terms to a lane                         product.py
            if those sums are as precise as TF32's, add them, times both scales           judge.py, precision.py
            otherwise multiply this tile of this group in float32
"""

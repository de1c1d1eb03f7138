"""Contractions, blocked as in BLIS. A is the left-hand side, B the right-hand side, and C the sums.

                    NR
                 +-----+-----+-----+
              KC |  B  |     |     |     a task:           MC rows of A times one micro-panel of B
                 +-----+-----+-----+     a micro-panel:    KC x NR of B, packed so that k walks through memory
                 |     |     |     |     the micro-kernel: MR x NR of C, summed over KC in registers
      KC         +-----+-----+-----+
   +-----+-----+ +-----+-----+-----+     for each task:
   |  A  |     | |  C  |     |     | MR      for each KC of the depth:
MC |     |     | +-----+     |     |             pack B's micro-panel, unless it is frozen
   |     |     | |     |     |     |             for each MR of the rows:
   +-----+-----+ +-----+-----+-----+                 the micro-kernel, and after the last KC, the epilogue
"""

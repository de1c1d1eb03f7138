"""The lock on state that all graphs share. There is only one, so that a fork cannot take two in the wrong order."""

import os
import threading

# Guards the totals, the output pool and the linker. Reentrant, because a finaliser may run while it is held.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

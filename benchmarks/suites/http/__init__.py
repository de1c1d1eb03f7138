"""`fusewright serve` in a process of its own, with clients on 127.0.0.1 that share its cores."""

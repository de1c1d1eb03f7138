"""Steps that a target generates by schedules written for them, and not from a loop nest."""

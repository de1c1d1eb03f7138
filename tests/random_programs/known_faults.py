def known_fault(program, messages):
    return None

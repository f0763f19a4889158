"""Changes task state: start, settlement, operator actions and termination."""

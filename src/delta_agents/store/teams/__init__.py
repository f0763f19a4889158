"""Tables of agents, engines, mail and memories."""

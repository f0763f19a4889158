"""JSON Schemas read from Python signatures, and validation against them."""

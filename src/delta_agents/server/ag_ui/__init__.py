"""The AG-UI protocol, for chat front ends. A thread is a key, and a run is part of a turn."""

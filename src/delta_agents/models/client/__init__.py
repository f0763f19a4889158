"""What all adapters share: endpoints, transport, errors and encoding."""

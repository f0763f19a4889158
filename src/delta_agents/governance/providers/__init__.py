"""Rules for a model's endpoint: its circuit breaker and its rate limits."""

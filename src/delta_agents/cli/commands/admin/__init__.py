"""Commands that operate a deployment: accounts, reports, services, the store and tokens."""

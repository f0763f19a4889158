"""Tables of accounts, spend and cost statistics."""

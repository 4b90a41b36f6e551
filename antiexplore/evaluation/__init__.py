"""Policy evaluation, in a simulator or off-policy from a dataset."""

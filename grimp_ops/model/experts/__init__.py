"""Experts: predictors of one column, which the attention of the default network mixes with its own head."""

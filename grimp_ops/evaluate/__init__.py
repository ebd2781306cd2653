"""Holdout evaluation of imputation on one table, with the baselines and the error analysis of the GRIMP paper."""

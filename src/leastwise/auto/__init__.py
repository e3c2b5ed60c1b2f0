"""Automatic model selection: a formula of splines and interactions, chosen on a sample of the rows."""

"""The formula language. A formula is data: it is parsed and interpreted, never executed."""

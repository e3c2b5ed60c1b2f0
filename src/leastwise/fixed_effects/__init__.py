"""Fixed effects, absorbed by the within transformation without creating dummy columns."""

"""A package, so that its tests share one server that stops when they end."""

"""The benchmark. Each suite measures JSON-able rows, and reports them as text."""

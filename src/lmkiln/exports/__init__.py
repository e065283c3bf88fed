"""Models in other runtimes' formats. Each is checked against its source before it is published."""

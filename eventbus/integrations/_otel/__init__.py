"""The parts of the OpenTelemetry listener."""

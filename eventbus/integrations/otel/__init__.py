"""Exports spans and metrics through the application's own OpenTelemetry providers."""

from eventbus._support.patches import require

require("opentelemetry.trace", "opentelemetry-sdk", "Exporting to OpenTelemetry")

from eventbus.integrations.otel._listener import OpenTelemetryListener  # noqa: E402

__all__ = ["OpenTelemetryListener"]

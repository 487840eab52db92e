"""Events, the span record, scopes, delivery, binding and signals."""

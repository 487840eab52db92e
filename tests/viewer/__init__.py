"""A package, so that its tests share one browser, which closes before other tests need the thread's event loop."""

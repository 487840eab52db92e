"""Providers' wire formats: one module for each, with its request, its whole reply and its stream.

Nothing here does I/O or imports an SDK. `eventbus.adapters` exports the parts that are public.
"""

"""Admission, batching and cancellation. Independent of HTTP."""

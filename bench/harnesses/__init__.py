"""Adapters with which public benchmark harnesses can measure batchivf."""

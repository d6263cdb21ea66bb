"""Megatron-LM imports the events from here."""

from .events import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]

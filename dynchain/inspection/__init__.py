"""Seeing what a model is made of, and where its time and memory go."""

from dynchain.inspection._profiler import Call, Profiler
from dynchain.inspection._summary import Layer, ModelSummary, summary

__all__ = ["Call", "Layer", "ModelSummary", "Profiler", "summary"]

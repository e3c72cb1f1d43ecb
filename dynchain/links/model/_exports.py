from dynchain.links.model._classifier import Classifier

__all__ = ["Classifier"]

from decode_targets import target

__all__ = ["target"]

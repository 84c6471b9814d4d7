from tilax.language.refusals import core_map, kernel

__all__ = ['core_map', 'kernel']

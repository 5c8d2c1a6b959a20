from segexp.studies.states import RunState as Task

__all__ = ["Task"]

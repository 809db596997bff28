from tensorkiln.flow import Region

__all__ = ["Region"]

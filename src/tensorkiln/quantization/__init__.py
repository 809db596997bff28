"""From a float model and sample data to a QDQ model. `pipeline` holds the whole way.

`encoding`, `observers` and `rules` need NumPy alone, so that a simulation elsewhere can share them.
"""

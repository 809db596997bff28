"""From a float model and sample data to a QDQ model. `pipeline` holds the whole way."""

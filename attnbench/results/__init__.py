"""The result record, its file, and its tables and exports."""

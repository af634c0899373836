"""The types that every strategy and stage is written against, and the job that runs them. All of it uses NumPy."""

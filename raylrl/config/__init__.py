"""A run's typed settings (`settings.py`), and how defaults and the user's choices resolve into them (`resolve.py`)."""

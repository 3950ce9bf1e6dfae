"""The operator's page. Start at `app.py`."""

"""What a task does next. Start with advance.py."""

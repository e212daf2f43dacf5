"""What a backend is given, and what it is judged by."""

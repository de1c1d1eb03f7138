"""What a model's Python can see or change while it is traced, and its graph would not show."""

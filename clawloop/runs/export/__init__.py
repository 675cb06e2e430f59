"""What a run learned, in forms that work without clawloop."""

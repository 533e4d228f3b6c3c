"""What a serving team needs to run a release without Kiln."""

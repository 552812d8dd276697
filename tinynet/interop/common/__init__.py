"""What the importers and exporters of all formats share."""

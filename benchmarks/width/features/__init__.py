"""Each feature through the interface that users call, at a usual size and at ten times that, beside a peer."""

"""The metric that the occlusion evaluation computes, one scorer for each task."""

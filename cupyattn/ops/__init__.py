"""The public functions, each with its options, its planner and its gradient rule."""
